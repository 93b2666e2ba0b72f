"""A partner uses a URL service on each HTTP transport of the official Python SDK."""

import sys

import pytest

from clients.plan import follow, route, texts
from harness import E2E, pair, serving


@pytest.mark.parametrize(
    ("upstream", "newest"),
    [("sse", "2025-11-25"), ("sessions", "2026-07-28"), ("stateless", "2026-07-28")],
)
def test_the_transport_is_detected_and_serves_both_kinds_of_client(nodes, upstream, newest):
    owner, guest = nodes.start("owner"), nodes.start("guest")
    with serving([sys.executable, E2E / "clients/upstream.py", upstream]) as url:
        owner.cli("add", "remote", "--url", url)
        pair(owner, guest, "remote")

        for program, revision in [("sdk1", "2025-11-25"), ("python", newest)]:
            for transport in ("http", "connect"):
                way = route(guest, transport, "owner/remote")
                report = follow(program, "default", way, [("shout", {"words": "grüß dich"})])
                assert texts(report) == ["GRÜSS DICH"]
                assert report["revision"] == revision
