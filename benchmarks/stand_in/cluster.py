"""Real agents with the stand-in VMM, each in a network namespace, on a bridge with a real etcd. They share a folder."""

import re
from contextlib import ExitStack, contextmanager

import httpx

from benchmarks.stand_in import stand_in_host
from tests.hosts.cluster import PORT, SERVICES, open_switch, plug_in, statuses
from tests.hosts.local import inside
from tests.hosts.services import Etcd
from tests.scenarios.shell import at_once


class StandInCluster:
    def __init__(self, folder, undo, switch, etcd, settings):
        self.etcd, self.nodes = etcd, []
        self._folder, self._undo, self._switch, self._settings = folder, undo, switch, settings
        self._original = None

    def grow(self, count, *, released=False):
        if not (released or self._original):
            with stand_in_host(self._folder / "original") as self._original:
                pass
        numbers = range(11 + len(self.nodes), 11 + len(self.nodes) + count)
        for pair in (numbers[start : start + 2] for start in range(0, count, 2)):
            self.nodes += at_once(lambda number: self._add(number, released), pair)
        self.wait_until_whole()

    def _add(self, number, released):
        like = None if released else self._original
        node = self._undo.enter_context(stand_in_host(self._folder / f"node{number}", released=released, like=like))
        self._undo.callback(node.reconfigure)  # so that it clears up without the others
        node.id, node.inner_port, address = node.node()["id"], PORT, plug_in(node.namespace, self._switch, number)
        own = {"url": f"http://{address}:{PORT}", "secret": "known to all the nodes"}
        node.reconfigure(
            folder={"path": str(self._folder / "store")}, cluster=self.etcd.settings | own | self._settings
        )
        return node

    def wait_until_whole(self):
        for node in self.nodes:
            node.wait(lambda: statuses(node) == {each.id: "ready" for each in self.nodes}, 60, "all nodes")  # noqa: B023

    def etcd_metric(self, pattern):
        """The sum of the series that match."""
        reply = inside(self._switch, lambda: httpx.get(f"{self.etcd.url}/metrics", trust_env=False))
        return sum(map(float, re.findall(rf"^{pattern} (\S+)$", reply.text, re.M)))


@contextmanager
def stand_in_cluster(folder, **settings):
    """It has no nodes yet. `settings` are for [cluster]."""
    (folder / "store").mkdir(parents=True)
    with ExitStack() as undo:
        switch = undo.enter_context(open_switch(folder))
        undo.callback((etcd := Etcd(folder / "etcd", switch, SERVICES, guarded=False)).kill)
        etcd.start()
        yield StandInCluster(folder, undo, switch, etcd, settings)
