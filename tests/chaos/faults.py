"""What goes wrong in a chaos run. Nodes, etcd and the store each have a sequence of faults, so these overlap."""

import itertools
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

from tests.chaos.history import Fault
from tests.hosts.cluster import LOST_AFTER_S, firewalled, frozen, powered_off, statuses


@contextmanager
def _agent_killed(node):
    node.stop_agent(crash=True)
    try:
        yield
    finally:
        node.start_agent()


@contextmanager
def _drained(node):
    """A drain may fail while another part is down, and then leaves sandboxes paused."""
    reply = node.api("POST", "/nodes/self", {"status": "draining"})
    assert reply.is_success or "are not drained" in reply.text, reply.text
    try:
        yield
    finally:
        node.api("POST", "/nodes/self", {"status": "ready"}).raise_for_status()


@contextmanager
def _killed(*servers):
    for server in servers:
        server.kill()
    try:
        yield
    finally:
        for server in servers:
            server.launch()
        for server in servers:
            server.wait_until_ready()


@contextmanager
def _frozen(server):
    server.freeze()
    try:
        yield
    finally:
        server.thaw()


def _cut_off(host):
    return firewalled(host, "drop")


@dataclass(frozen=True)
class Kind:
    name: str
    inject: Callable
    """Takes the target, and returns a context manager."""
    leases: tuple[float, float]
    """The range of its length, in `cluster.lost_after_s`. The lab's longer one counts only for faults of nodes."""
    is_node_outage: bool = False


SHORT, LONG, EITHER = (0.2, 0.6), (1.3, 2.2), (0.3, 1.8)

OF_NODES = [
    Kind("agent killed", _agent_killed, EITHER, True),
    Kind("node powered off", powered_off, LONG, True),
    Kind("node frozen briefly", frozen, SHORT, True),
    Kind("node frozen", frozen, LONG, True),
    Kind("node cut off", _cut_off, LONG, True),
    Kind("node cut off from etcd", lambda node: firewalled(node, "tcp dport 2379 drop"), LONG, True),
    Kind("node drained", _drained, SHORT),
]
OF_ETCD = [
    Kind("etcd member killed", _killed, EITHER),
    Kind("etcd member frozen", _frozen, EITHER),
    Kind("etcd member cut off", _cut_off, EITHER),
]
NO_QUORUM = Kind("two etcd members killed", lambda pair: _killed(*pair), EITHER)
OF_THE_STORE = [
    Kind("store killed", _killed, SHORT),
    Kind("store frozen", _frozen, EITHER),
    Kind("store cut off", _cut_off, EITHER),
]


class Faults:
    """Each method injects one fault after another, until the event `stop` is set and its last one is healed."""

    def __init__(self, cluster, history, now):
        self._cluster, self._history, self._now = cluster, history, now

    def of_nodes(self, random, stop, kinds, among):
        def is_back(node):
            return all(statuses(each).get(node.id) == "ready" for each in self._cluster.nodes)

        lease_s = self._cluster.lost_after_s
        for kind in self._rounds(random, stop, kinds, (0.5 * lease_s, 1.5 * lease_s)):
            node = random.choice(among)
            with self._recorded(kind, node.id):
                self._inject(random, stop, kind, node, lease_s)
                node.wait(lambda: is_back(node), 120, f"the return of {node.id} after: {kind.name}")  # noqa: B023

    def of_etcd(self, random, stop):
        """The leader is hit half of the time."""
        etcd = self._cluster.etcd
        for kind in self._rounds(random, stop, [*OF_ETCD, *OF_ETCD, NO_QUORUM], (LOST_AFTER_S, 3 * LOST_AFTER_S)):
            leader = etcd.leader()
            followers = random.sample([member for member in etcd.members if member is not leader], 2)
            name, member = random.choice([("leader", leader), ("follower", followers[0])])
            with self._recorded(kind, name):
                self._inject(random, stop, kind, (member, followers[1]) if kind is NO_QUORUM else member)
                for each in etcd.members:
                    each.wait_until_ready()

    def of_the_store(self, random, stop):
        for kind in self._rounds(random, stop, OF_THE_STORE, (3 * LOST_AFTER_S, 7 * LOST_AFTER_S)):
            with self._recorded(kind, "store"):
                self._inject(random, stop, kind, self._cluster.s3)

    def _rounds(self, random, stop, kinds, quiet_s):
        """Each round has every kind once."""
        for kind in itertools.chain.from_iterable(random.sample(kinds, len(kinds)) for _ in itertools.count()):
            if stop.wait(random.uniform(*quiet_s)):
                return
            yield kind

    def _inject(self, random, stop, kind, target, lease_s=LOST_AFTER_S):
        with kind.inject(target):
            stop.wait(random.uniform(*kind.leases) * lease_s)

    @contextmanager
    def _recorded(self, kind, target):
        began = self._now()
        try:
            yield
        finally:
            self._history.faults.append(Fault(kind.name, target, began, self._now(), kind.is_node_outage))
