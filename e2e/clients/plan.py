"""Has a client program follow a plan (see plan.ts), and reads its report."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from clients import python_sdk
from harness import E2E, Node, run


def route(node: Node, transport: str, target: str = "") -> dict[str, Any]:
    """The way to `target` by "http", "sse" or "connect". No target is the node's own server."""
    if transport == "connect":
        return {"transport": transport, "command": node.command("connect", *target.split())}
    path = {"http": "/mcp", "sse": "/sse"}[transport] + (f"/{target}" if target else "")
    return {"transport": transport, "url": node.url(path), "token": node.token()}


def follow(
    program: str,
    mode: str,
    way: Mapping[str, Any],
    calls: Iterable[tuple[str, Mapping[str, Any]]],
) -> Any:
    """The report of "python", "sdk1" or "sdk2" on listing the tools and making the calls."""
    named = [{"name": name, "arguments": arguments} for name, arguments in calls]
    plan = {"route": way, "mode": mode, "calls": named}
    if program == "python":
        return python_sdk.follow(plan)
    return json.loads(run(["node", E2E / f"clients/{program}.ts", json.dumps(plan)]).stdout)


def texts(report: Mapping[str, Any]) -> list[str]:
    """The text that each call returned. Every call must have succeeded."""
    assert "error" not in report, report["error"]
    assert not any(result.get("isError") for result in report["results"]), report["results"]
    return ["".join(part["text"] for part in result["content"]) for result in report["results"]]
