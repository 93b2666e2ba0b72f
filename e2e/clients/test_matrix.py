"""Each official client, on each transport, uses a partner's servers of each era.

docs/compatibility.md shows these results; change the two together.
"""

import json
from dataclasses import dataclass

import pytest

from clients.plan import follow, route, texts
from harness import E2E, pair, run

OLD, NEW = "2025-11-25", "2026-07-28"

# (program, mode): the revisions that it will speak, best first.
CLIENTS = {
    ("python", "default"): [NEW, OLD],
    ("python", NEW): [NEW],
    ("sdk1", "default"): [OLD],
    ("sdk2", "default"): [OLD],
    ("sdk2", "auto"): [NEW, OLD],
    ("sdk2", NEW): [NEW],
}


@dataclass
class Server:
    command: list
    revisions: list
    tool: str
    arguments: dict
    answer: str


SERVERS = {
    "everything": Server(["mcp-server-everything"], [OLD], "get-sum", {"a": 20, "b": 22}, "is 42"),
    "time": Server(
        ["mcp-server-time"], [OLD, NEW], "get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"
    ),
    # Over HTTP, its argument also travels in a header, which must be in the Base64 form.
    "newest": Server(
        ["node", E2E / "conformance/server/main.ts", "--sessionless-only"],
        [NEW],
        "test_header_parameter",
        {"region": "Zürich"},
        "Zürich",
    ),
}


def mismatch(program, mode, transport):
    """Part of what a client reports when it shares no revision with the server."""
    match program, mode, transport:
        case _, "default", _:
            return f"Unsupported protocol version: {OLD}"
        case "sdk2", _, _:
            return f"the server did not offer pinned protocol version {NEW}"
        case "python", _, "http":
            return "`everything` speaks only the MCP revisions that have sessions"
        case "python", _, "connect":
            # It skips `server/discover`, so it gets the older server's own answer.
            return "validation errors for ListToolsResult"


def cases():
    """HTTP+SSE predates the choice of revision, so it is tried on the defaults alone."""
    return [
        (program, mode, transport)
        for program, mode in CLIENTS
        for transport in ("http", "connect", "sse")
        if transport != "sse" or mode == "default"
    ]


@pytest.fixture(scope="module")
def guest(module_nodes):
    owner, guest = module_nodes.start("owner"), module_nodes.start("guest")
    for name, server in SERVERS.items():
        owner.cli("add", name, "--", *server.command)
    pair(owner, guest, *SERVERS)
    return guest


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize(("program", "mode", "transport"), cases())
def test_a_client_gets_the_best_shared_revision(guest, program, mode, transport, name):
    server = SERVERS[name]
    way = route(guest, transport, f"owner/{name}")

    report = follow(program, mode, way, [(server.tool, server.arguments)])

    shared = [revision for revision in CLIENTS[program, mode] if revision in server.revisions]
    if shared:
        assert server.answer in texts(report)[0]
        assert server.tool in report["tools"]
        assert report["revision"] == shared[0]
    else:
        assert mismatch(program, mode, transport) in report.get("error", ""), report


@pytest.mark.parametrize(("program", "mode", "transport"), cases())
def test_the_nodes_own_server_reaches_every_era(guest, program, mode, transport):
    calls = [
        ("find_tools", {"query": "current time"}),
        ("describe_tool", {"service": "owner/time", "tool": "get_current_time"}),
        *(
            ("call_tool", {"service": f"owner/{name}", "tool": s.tool, "arguments": s.arguments})
            for name, s in SERVERS.items()
        ),
    ]

    report = follow(program, mode, route(guest, transport), calls)

    found, described, *answers = texts(report)
    assert report["revision"] == CLIENTS[program, mode][0]
    assert sorted(report["tools"]) == ["call_tool", "describe_tool", "find_tools"]
    assert "get_current_time" in found
    assert "timezone" in described
    for server, answer in zip(SERVERS.values(), answers, strict=True):
        assert server.answer in answer


def test_clients_that_never_send_delete_do_not_use_up_the_slots(guest):
    way = json.dumps(route(guest, "http", "owner/everything"))
    visits = 20  # More than the service's 16 slots, and the 12 of them that a partner may hold.

    done = run(["node", E2E / "clients/visits.ts", way, str(visits)])

    assert done.stdout.splitlines() == [f"Echo: visit {n}" for n in range(visits)]
