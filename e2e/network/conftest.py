"""Gives each test a private internet, and a pool of threads for its clients."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from network.sites import World
from network.topology import Internet


@pytest.fixture
def internet():
    with Internet() as made:
        yield made


@pytest.fixture
def clients():
    pool = ThreadPoolExecutor(64)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def world(internet, nodes):
    yield World(internet, nodes)
    # A drain would wait for calls that a test left running on purpose.
    for node in nodes.started:
        node.kill()
        assert "panicked at" not in node.log()
