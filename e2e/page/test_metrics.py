"""Prometheus's own tool accepts `/metrics`."""

from harness import fetch, pair, run, tool


def test_promtool_finds_no_fault_in_the_metrics(nodes):
    node = nodes.start("here", args=["--demo"])
    pair(node, nodes.start("acme"), "demo")
    node.cli("call", "demo", "echo", '{"text": "hello"}')
    metrics = fetch(node.url("/metrics"), token=node.token()).text
    assert 'slotmesh_call_duration_seconds_count{service="demo"} 1\n' in metrics
    run([tool("promtool"), "check", "metrics"], stdin=metrics)
