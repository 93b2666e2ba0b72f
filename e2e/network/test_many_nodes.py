"""Replicas under load, and many partners on one provider."""

import json
import threading
from collections import Counter

import pytest

from harness import McpError, wait_for
from network.sites import echoes, reached, service

REPLICAS = ["one", "two", "three"]


@pytest.fixture
def pool(world):
    """A guest, and by name the three nodes that it knows as the partner `pool`."""
    guest = world.start("guest", world.internet.behind_nat("guest"))
    dials_in = (
        f"[partners.guest]\npeers = ['/p2p/{guest.node.peer_id}']\ngrants = ['svc']\nrate = 0"
    )
    replicas = {name: world.public(name, service(name) + dials_in) for name in REPLICAS}
    peers = [at for site in replicas.values() for at in site.node.json("status")["addresses"]]
    guest.node.config_file.write_text(f"[partners.pool]\npeers = {json.dumps(peers)}")
    guest.node.cli("reload")

    def all_fit():
        online = all(node["online"] for node in guest.nodes_of("pool"))
        return online and all(
            s.node.json("list")[0]["health"] == "healthy" for s in replicas.values()
        )

    wait_for("every replica", all_fit)
    return guest, replicas


class Load:
    """Clients that open a session, call twice and leave, over and over, until the block ends."""

    def __init__(self, clients, guest):
        self.served, self.failed = [], []
        self._stop = threading.Event()
        self._workers = [clients.submit(self._work, guest) for _ in range(4)]

    def _work(self, guest):
        for number in range(5000):
            if self._stop.is_set():
                return
            server = None
            try:
                with guest.session("pool/svc") as session:
                    server = session.server["serverInfo"]["name"]
                    assert session.call("name") == server and echoes(session, str(number))
                self.served.append(server)
            except McpError as error:
                self.failed.append((server, error))

    def serves_more(self, count):
        goal = len(self.served) + count
        wait_for(f"{count} more sessions", lambda: len(self.served) >= goal)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        for worker in self._workers:
            worker.result()


def calls_on_each(clients, guest, gate):
    """A running call on each replica, by its name."""
    sessions = {}

    def on_each():
        session = guest.session("pool/svc")
        if sessions.setdefault(session.call("name"), session) is not session:
            session.close()
        return len(sessions) == len(REPLICAS)

    wait_for("a session on each replica", on_each)
    calls = {n: clients.submit(s.call, "wait", {"gate": str(gate)}) for n, s in sessions.items()}
    for name in calls:
        reached(gate, name)
    return calls


def test_killing_a_replica_fails_only_the_sessions_on_it(pool, clients, tmp_path):
    guest, replicas = pool
    calls = calls_on_each(clients, guest, tmp_path / "gate")
    with Load(clients, guest) as load:
        load.serves_more(30)
        assert set(load.served) == set(REPLICAS)
        replicas["two"].node.kill()
        with pytest.raises(McpError):
            calls.pop("two").result()
        load.serves_more(30)
    (tmp_path / "gate").touch()
    assert all(call.result() == name for name, call in calls.items())
    # Each client had at most one session there, perhaps before it had learnt the server's name.
    assert len(load.failed) <= 4, load.failed
    assert all(on in ("two", None) and "lost" in str(error) for on, error in load.failed), (
        load.failed
    )


def test_draining_a_replica_fails_no_call_in_flight(pool, clients, tmp_path):
    guest, replicas = pool
    calls = calls_on_each(clients, guest, tmp_path / "gate")
    with Load(clients, guest) as load:
        load.serves_more(15)
        stopped = clients.submit(replicas["two"].node.stop)
        wait_for("the drain", lambda: "draining" in replicas["two"].node.try_cli("status").stdout)
        load.serves_more(10)
        (tmp_path / "gate").touch()
        assert all(call.result() == name for name, call in calls.items())
        assert stopped.result() == 0
        load.serves_more(15)
    # A session that was between calls is told that it has ended, and its request never ran.
    assert len(load.failed) <= 4, load.failed
    assert all("-31404" in str(error) for _, error in load.failed), load.failed


def test_a_crowd_finds_its_way_back_through_a_restarted_relay(world, clients):
    relay, office = world.public("relay"), world.internet.behind_nat("office", "symmetric")
    host = world.internet.behind_nat("owner", "symmetric")
    owner = world.start("owner", host, service("owner", "slots = 64"))
    owner.join(relay, "--relay")
    guests = list(clients.map(lambda n: world.start(f"guest{n}", office, p2p=["none"]), range(16)))
    list(clients.map(lambda guest: guest.join(owner, "--service", "svc"), guests))
    relay.node.stop()
    relay.node.start()
    assert all(clients.map(lambda guest: echoes(guest.session_soon("owner/svc")), guests))


def test_fifty_partners_use_one_provider_at_once(world, clients):
    provider = world.public("provider", service("provider", "slots = 64"))
    office = world.internet.behind_nat("office")
    joined, working = threading.Barrier(50), threading.Barrier(50)

    def visit(number):
        try:
            partner = world.start(f"partner{number}", office, p2p=["none"])
            joined.wait()
            partner.join(provider, "--service", "svc")
            session = partner.session("provider/svc")
            working.wait()
        except BaseException:
            joined.abort()
            working.abort()
            raise
        # Every partner numbers its requests alike, so only the text tells their replies apart.
        texts = [f"{number}-{call}-" * (1 + call**2) for call in range(40)]
        replies = [session.call("echo", {"text": text}).split(" ") for text in texts]
        assert [text for _, text in replies] == texts
        return {pid for pid, _ in replies}

    visits = [clients.submit(visit, number) for number in range(50)]
    errors = [error for visit in visits if (error := visit.exception())]
    assert not [error for error in errors if not isinstance(error, threading.BrokenBarrierError)]
    pids = [pid for visit in visits for pid in visit.result()]
    assert len(pids) == len(set(pids)) == provider.slots_used() == 50
    records = map(json.loads, provider.node.cli("audit", "--json").splitlines())
    calls = Counter(record["caller"] for record in records if record["event"] == "call")
    assert calls == {f"partner:partner{number}": 40 for number in range(50)}
