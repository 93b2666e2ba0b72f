"""slotmesh alone, at two sizes of each kind of work. No cost should grow faster than the work."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from bench import proc
from bench.stage import Client, Stage, free_server, service
from bench.table import Unit, memory, seconds, show, times, whole
from harness import Node, fetch, wait_for

GROWTH = 10
IDLE_SECONDS = 3
OPENS_AT_ONCE = 5

Figures = Iterator[tuple[str, float, Unit]]


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _at_rest(node: Node) -> Figures:
    token = node.token()
    yield "`ps`", _timed(lambda: node.cli("ps")), seconds
    started = time.perf_counter()
    assert fetch(node.url("/metrics"), token=token).status == 200
    yield "`/metrics`", time.perf_counter() - started, seconds
    proc.settle()
    before = proc.cpu(node.pid)
    time.sleep(IDLE_SECONDS)
    yield "node CPU in an idle second", (proc.cpu(node.pid) - before) / IDLE_SECONDS, seconds


def _sessions(stage: Stage, count: int) -> Figures:
    room = count + 16
    config = f"[node]\nmax_processes = {room}\n" + service("svc", free_server(), f"slots = {room}")
    node = stage.node(config)
    client = stage.http(node, "svc")
    # What the first session costs once is no part of what each one costs.
    client.open()
    client.call(100)
    client.close()
    proc.settle()
    empty, descriptors = proc.resident(node.pid), proc.descriptors(node.pid)

    opening = sum(client.open(OPENS_AT_ONCE).total for _ in range(count // OPENS_AT_ONCE))
    yield "open them all", opening, seconds
    yield "a call, on each in turn (median)", median(client.call(10).each), seconds
    proc.settle()
    yield "node memory for an idle session", (proc.resident(node.pid) - empty) / count, memory
    client.listen()
    proc.settle()
    yield "the same with a GET stream open", (proc.resident(node.pid) - empty) / count, memory
    supervisors = [proc.proportional(pid) for pid in proc.children(node.pid)]
    yield "a supervisor's memory (PSS)", median(supervisors), memory
    yield "node descriptors added", proc.descriptors(node.pid) - descriptors, whole
    yield from _at_rest(node)

    def close() -> None:
        client.close()
        wait_for("the trees to end", lambda: all(r["role"] == "spare" for r in node.json("ps")))

    yield "close them all", _timed(close), seconds
    time.sleep(2 * IDLE_SECONDS)
    yield "node memory still added 6 s later", proc.resident(node.pid) - empty, memory


def _services(stage: Stage, count: int) -> Figures:
    config = "".join(service(f"svc{index}", free_server()) for index in range(count))
    yield "start and probe them all", _timed(lambda: stage.node(config)), seconds
    node = stage.nodes.started[0]
    proc.settle()
    yield "node memory", proc.resident(node.pid), memory
    client = stage.http(node, f"svc{count - 1}")
    client.open()
    yield "a call (median)", median(client.call(500).each), seconds
    client.close()
    yield "`list`", _timed(lambda: node.cli("list")), seconds
    yield from _at_rest(node)


def _echoes(client: Client, size: int) -> Figures:
    client.open()
    client.call(100)
    before = client.gateway_memory()
    yield "send it and get it back (median)", median(client.call(5, send=size).each), seconds
    yield "most node memory added", sum(map(proc.peak, client.gateways)) - before, memory
    time.sleep(IDLE_SECONDS)
    yield "still added afterwards, session open", client.gateway_memory() - before, memory
    client.close()


def _messages(stage: Stage, size: int) -> Figures:
    return _echoes(stage.slotmesh(free_server()), size)


def _mesh_messages(stage: Stage, size: int) -> Figures:
    return _echoes(stage.slotmesh_mesh_http(free_server()), size)


@dataclass(frozen=True)
class Scale:
    figures: Callable[[Stage, int], Figures]
    small: int
    of: str

    def run(self, *, quick: bool) -> None:
        small = self.small // GROWTH if quick else self.small
        sizes, columns = (small, small * GROWTH), []
        for size in sizes:
            with Stage() as stage:
                columns.append(list(self.figures(stage, size)))
        rows = [
            [figure, unit(low), unit(high), times(high / low) if min(low, high) > 0 else ""]
            for (figure, low, unit), (_, high, _) in zip(*columns, strict=True)
        ]
        show([self.of, *map(whole, sizes), "growth"], rows)


SCALES = {
    "sessions": Scale(_sessions, 100, "sessions"),
    "services": Scale(_services, 20, "services"),
    "messages": Scale(_messages, 3_000_000, "bytes in a message"),
    "mesh-messages": Scale(_mesh_messages, 3_000_000, "bytes in a message, through two nodes"),
}
