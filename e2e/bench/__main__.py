"""Measures slotmesh beside other gateways, and as its work grows, and prints Markdown tables.

It installs the peers from crates.io and npm on first use (the two in Rust take long to build), and
then runs everything in namespaces of its own, with no network but loopback. $SLOTMESH_BIN is the
binary to measure; without it, a release build is made. A wrong reply fails the run, and a missed
target does not.
"""

import argparse
import os
import resource
import signal
import sys
from pathlib import Path

from bench import table, tools
from bench.compare import HEAD, ROWS, Effort
from bench.scale import SCALES
from harness import run, slotmesh

GROUPS = {"peers": list(ROWS), "scale": list(SCALES)}
# As the first process of a PID namespace, it takes whatever it started with it when it ends.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def options() -> argparse.Namespace:
    listed = "\n".join(f"{group}: {' '.join(names)}" for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="e2e/bench/run",
        description=__doc__,
        epilog=listed,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="rows or groups (default: all)")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--rounds", type=int, default=10, help="rounds in a row (default: 10)")
    parser.add_argument(
        "--quick", action="store_true", help="only try it out: few calls, and an unoptimised client"
    )
    chosen = parser.parse_args()
    chosen.rows = [row for name in chosen.rows or GROUPS for row in GROUPS.get(name, [name])]
    if unknown := [row for row in chosen.rows if row not in ROWS and row not in SCALES]:
        parser.error(f"no such row: {' '.join(unknown)}\n{listed}")
    if chosen.rounds < 1:
        parser.error("--rounds must be at least 1")
    return chosen


def describe(peers: list[str]) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    system = os.uname()
    programs = [run([slotmesh(), "--version"]).stdout.strip()]
    programs += [f"{peer} {tools.VERSIONS[peer]}" for peer in peers]
    cores = f"{len(os.sched_getaffinity(0))} cores of {next(models, system.machine)}"
    load = f"load {os.getloadavg()[0]:.1f} at the start"
    return f"{', '.join(programs)}. {cores}, Linux {system.release}, {load}.\n"


def main() -> None:
    chosen = options()
    compared = [ROWS[name] for name in chosen.rows if name in ROWS]
    peers = [] if chosen.alone else sorted({row.peer for row in compared})
    if os.getpid() != 1 or "SLOTMESH_BENCH_LOAD" not in os.environ:
        tools.install(peers, release=not chosen.quick)
        os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, "-m", "bench", *sys.argv[1:]])

    # A namespace's first process ignores the signals that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run(["ip", "link", "set", "lo", "up"])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(describe(peers), flush=True)
    effort = Effort(2, 100) if chosen.quick else Effort(chosen.rounds, 2000)
    results = []
    for row in compared:
        results.append(row.run(effort, alone=chosen.alone))
        print("bench:", *results[-1], sep="  ", file=sys.stderr)
    if results:
        table.show(HEAD[: len(results[0])], results)
    for name in chosen.rows:
        if name in SCALES:
            SCALES[name].run(quick=chosen.quick)


main()
