"""Three agents, each in a network namespace of its own, on a bridge with etcd and an S3 server."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.hosts.census import running_vms
from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.local import local_host, network_namespace
from tests.hosts.services import Etcd, s3_server
from tests.scenarios.shell import at_once

SERVICES, PORT = "10.99.0.1", 7480
EVENTS = {"key": "the key of the webhooks of all the nodes", "allowed_ranges": ["10.99.0.0/24"]}
LOST_AFTER_S = round(8 * TIMEOUT_SCALE)

_PLUG_IN = """
    ip link add lan type veth peer name "port$2" netns "$1"
    ip address add "10.99.0.$2/24" dev lan
    ip link set lan up
    nsenter --net="$1" ip link set "port$2" master switch up
"""


@dataclass
class Cluster:
    nodes: list
    etcd: Etcd
    s3: object

    def wait_until_whole(self):
        for node in self.nodes:
            node.wait(lambda: statuses(node) == {each.id: "ready" for each in self.nodes}, 60, "all nodes")  # noqa: B023
            node.wait(lambda: node.api("GET", f"/sandboxes/{'0' * 20}").status_code == 404, 60, "etcd")  # noqa: B023

    def vms(self):
        return at_once(running_vms, self.nodes)

    def expect_vms(self, *counts):
        self.nodes[0].wait(lambda: self.vms() == list(counts), what=f"VMs {counts}")

    def log(self):
        return "\n".join(f"== {node.id}\n{node.log()}" for node in self.nodes)


def statuses(node):
    reply = node.api("GET", "/nodes")
    return {item["id"]: item["status"] for item in reply.json()} if reply.is_success else {}


@contextmanager
def firewalled(node, rule):
    """It applies to all that crosses its link to the others, either way."""
    chains = [
        f"chain {hook} {{ type filter hook {hook} priority -300; {side} lan {rule}; }}"
        for hook, side in (("input", "iifname"), ("output", "oifname"))
    ]
    node.run("nft", f"table inet trouble {{ {'; '.join(chains)}; }}")
    try:
        yield
    finally:
        node.run("nft", "delete table inet trouble")


@contextmanager
def powered_off(node):
    """Its agent, its VMs and its daemons all die at once."""
    pids = [int(path.read_text().split()[0]) for path in (node.runtime / "processes").iterdir() if not path.suffix]
    node.stop_agent(crash=True)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    (node.runtime / "providers").unlink()  # by which an agent knows that the host has not restarted
    try:
        yield
    finally:
        node.start_agent()


def received_bytes(node):
    return int(next(line for line in node.run("cat", "/proc/net/dev").splitlines() if "lan:" in line).split()[1])


@contextmanager
def open_cluster(folder, *, full, variant=None):
    """`variant` takes the cluster and a node, and gives tables to use in the place of [s3]."""
    # Only the full tests wait for an outage to be noticed. In the others, a busy machine must not pass for one.
    timeout_s, lost_after_s = (3, LOST_AFTER_S) if full else (30, 10 * LOST_AFTER_S)
    with ExitStack() as undo:
        switch = undo.enter_context(network_namespace(folder / "switch"))
        bridge = f"link add switch type bridge\naddress add {SERVICES}/24 dev switch\nlink set switch up\n"
        subprocess.run(["nsenter", f"--net={switch}", "ip", "-batch", "-"], input=bridge, text=True, check=True)
        etcd, s3 = Etcd(folder / "etcd", switch, SERVICES), s3_server(folder / "s3", switch, SERVICES, full=full)
        undo.callback(etcd.kill)
        undo.callback(s3.kill)

        def make_node(number):
            (own := folder / f"node{number}").mkdir()
            node = undo.enter_context(local_host(own, small_disk=False))
            undo.callback(node.reconfigure)  # so that it clears up without the others
            node.sh(_PLUG_IN, switch, number)
            node.id, node.inner_port, node.address = node.node()["id"], PORT, f"10.99.0.{number}"
            return node

        def join(node):
            own = {"url": f"http://{node.address}:{PORT}", "secret": "known to all the nodes", "timeout_s": timeout_s}
            settings = etcd.settings | own | {"lost_after_s": lost_after_s, "labels": {"address": node.address}}
            tables = variant(cluster, node) if variant else {"s3": s3.settings | {"timeout_s": timeout_s}}
            tables = {"gateway": {"key": "the key of the secrets of all the nodes"}} | tables
            node.reconfigure(**tables | {"cluster": settings | tables.get("cluster", {}), "events": EVENTS})

        steps = [etcd.start, s3.start, *(lambda number=number: make_node(number) for number in (11, 12, 13))]
        cluster = Cluster(at_once(lambda step: step(), steps)[2:], etcd, s3)
        at_once(join, cluster.nodes)
        cluster.wait_until_whole()
        yield cluster
