"""The end of a chaos run: uses all that should exist, deletes it, and notes what is left. The checker judges."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.history import DELETE, SNAPSHOT

SETTLES_WITHIN_S = 90
TRIES = 3
_RECORDS = """
    SELECT id FROM sandboxes UNION SELECT name FROM templates WHERE recipe IS NULL
    UNION SELECT key FROM cached_snapshots WHERE key GLOB 'naming *' OR key GLOB 'stored *'
"""
_LASTING_KEYS = re.compile(r"/agentenv/(ended/|leases/|receipts/|live/(id$|nodes/|owners/|templates-changed$))")


def layer_files(cluster):
    return {node.id: node.run("ls", node.home / "layers").split() for node in cluster.nodes}


class Audit:
    def __init__(self, cluster, history, client):
        """Make it before any client's first call."""
        self._cluster, self._history, self._client = cluster, history, client
        self._layers_of_base = layer_files(cluster)

    def run(self, nodes_for):
        """`nodes_for` has the nodes that can restore each snapshot."""
        cluster, history, client = self._cluster, self._history, self._client
        cluster.wait_until_whole()
        time.sleep(history.rejoin_s)
        self._until(self._vms_match_records)
        history.healed_at = client.now()

        made = {name: call.kind for call in history.calls for name in call.made}
        for name in sorted(name for name, kind in made.items() if kind == SNAPSHOT):
            if not any(call.kind == DELETE and call.subject == name and call.succeeded for call in history.calls):
                self._start_from(name, nodes_for[name][-1])
        sandboxes = {name for name, kind in made.items() if kind != SNAPSHOT} | cluster.nodes[0].states().keys()
        with ThreadPoolExecutor(len(cluster.nodes)) as pool:
            list(pool.map(self._use_and_kill, sorted(sandboxes)))
        for each in cluster.nodes[0].api("GET", "/snapshots?limit=1000").raise_for_status().json():
            client.delete(cluster.nodes[0], each["snapshotID"])
        self._until(self._nothing_is_left)

    def _until(self, condition):
        deadline = time.monotonic() + SETTLES_WITHIN_S * self._cluster.scale
        while not condition() and time.monotonic() < deadline:
            time.sleep(2)

    def _vms_match_records(self):
        history, nodes = self._history, self._cluster.nodes
        query = "SELECT id FROM sandboxes WHERE NOT stopped"
        history.holders = {node.id: [sandbox for (sandbox,) in node.sql(query)] for node in nodes}
        history.vms = {node.id: count for node, count in zip(nodes, self._cluster.vms(), strict=True)}
        return all(history.vms[node.id] == len(history.holders[node.id]) for node in nodes)

    def _start_from(self, snapshot, node):
        for _ in range(TRIES):
            if (call := self._client.create(node, snapshot, node)).succeeded or call.status == 404:
                return

    def _use_and_kill(self, sandbox):
        """Every node is asked, since one that was away may still have it."""
        client, nodes = self._client, self._cluster.nodes
        for _ in range(TRIES):
            if all([client.describe(node, sandbox).ending for node in nodes]):  # noqa: C419
                return
            client.resume(nodes[0], sandbox)
            if all([client.append(node, sandbox).succeeded for node in nodes]):  # noqa: C419
                break
        client.kill(nodes[0], sandbox)

    def _nothing_is_left(self):
        cluster, history = self._cluster, self._history
        files = [f"{node} file {name}" for node, names in layer_files(cluster).items() for name in names]
        records = [f"{node.id} record {name}" for node in cluster.nodes for (name,) in node.sql(_RECORDS)]
        vms = [f"{node.id} VMs" for node, count in zip(cluster.nodes, cluster.vms(), strict=True) if count]
        # A killed node's sweep stays until an upload five minutes later. It keeps no object alive.
        objects = [_without_pins_id(key) for key in cluster.s3.keys() if not key.startswith("sweeps/")]  # noqa: SIM118
        keys = [key for key in cluster.etcd.keys() if not _LASTING_KEYS.match(key)]  # noqa: SIM118
        history.at_last, history.at_first = [*files, *records, *vms, *objects, *keys], self._of_base()
        return set(history.at_last) <= set(history.at_first)

    def _of_base(self):
        names = []
        for node in self._cluster.nodes:
            files = self._layers_of_base[node.id]
            names += [f"{node.id} file {name}" for name in files]
            for key, layer_id in node.sql("SELECT key, layer_id FROM known_layers WHERE key GLOB 'layers/*'"):
                if any(name.startswith(layer_id) for name in files):
                    names += [key, f"pins/{key}/{node.id}"]
        return names


def _without_pins_id(key):
    return re.sub(r"^(pins/.*)-[a-z0-9]{20}$", r"\1", key)
