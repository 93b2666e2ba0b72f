"""Builds the routes that the client programs take (see plan.ts)."""

from typing import Any

from harness import Node


def route(node: Node, transport: str, target: str = "") -> dict[str, Any]:
    """The way to `target` by "http", "sse" or "connect". No target is the node's own server."""
    if transport == "connect":
        return {"transport": transport, "command": node.command("connect", *target.split())}
    path = {"http": "/mcp", "sse": "/sse"}[transport] + (f"/{target}" if target else "")
    return {"transport": transport, "url": node.url(path), "token": node.token()}
