"""Three agents, each in a network namespace of its own, on a bridge with etcd and an S3 server."""

import fcntl
import os
import signal
import struct
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.hosts.census import running_vms
from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.lab import lab
from tests.hosts.local import inside, local_host, network_namespace
from tests.hosts.services import Etcd, EtcdCluster, s3_server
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
_TUNSETIFF, _TAP_WITHOUT_PACKET_INFO = 0x400454CA, 0x1002


@dataclass
class Cluster:
    nodes: list
    etcd: Etcd | EtcdCluster
    s3: object
    lost_after_s: int

    @property
    def scale(self):
        return max(node.scale for node in self.nodes)

    def like(self, node):
        """The nodes that can restore its snapshots' memory."""
        return [each for each in self.nodes if each.production == node.production]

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
    node.stop_agent(crash=True)
    _signal(node.pids(), signal.SIGKILL)
    (node.runtime / "providers").unlink()  # by which an agent knows that the host has not restarted
    try:
        yield
    finally:
        node.start_agent()


@contextmanager
def frozen(node):
    """Its agent, its VMs and its daemons all stand still, as when a hypervisor suspends it."""
    _signal(node.pids(), signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(node.pids(), signal.SIGCONT)


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def received_bytes(node):
    return int(next(line for line in node.run("cat", "/proc/net/dev").splitlines() if "lan:" in line).split()[1])


@contextmanager
def open_switch(folder):
    with network_namespace(folder / "switch") as switch:
        bridge = f"link add switch type bridge\naddress add {SERVICES}/24 dev switch\nlink set switch up\n"
        subprocess.run(["nsenter", f"--net={switch}", "ip", "-batch", "-"], input=bridge, text=True, check=True)
        yield switch


def plug_in(namespace, switch, number):
    """Returns its address."""
    subprocess.run(["nsenter", f"--net={namespace}", "bash", "-euc", _PLUG_IN, "-", switch, str(number)], check=True)
    return f"10.99.0.{number}"


@contextmanager
def _lab_on(switch, folder, number, files):
    """`files` are copied to the same paths in it."""
    with inside(switch, lambda: open("/dev/net/tun", "r+b", buffering=0)) as tap:
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", b"lab", _TAP_WITHOUT_PACKET_INFO))
        subprocess.run(["nsenter", f"--net={switch}", "ip", "link", "set", "lab", "master", "switch", "up"], check=True)
        with lab(folder, tap) as node:
            node.address = f"10.99.0.{number}"
            node.sh('ip link set eth1 name lan; ip address add "$1/24" dev lan; ip link set lan up', node.address)
            for path in files:
                node.sh('mkdir -p "${1%/*}"; printf %s "$2" >"$1"', path, Path(path).read_text())
            yield node


@contextmanager
def open_cluster(folder, *, full, variant=None, size=3, separate_services=False, with_lab=False):
    """`variant` takes the cluster and a node, and gives tables to use in the place of [s3].

    With `separate_services`, etcd has three members, and each of them and the store has a namespace of its own.
    `with_lab` makes the last node the lab.
    """
    # Only the full tests wait for an outage to be noticed. In the others, a busy machine must not pass for one.
    timeout_s, lost_after_s = (3, LOST_AFTER_S * (3 if with_lab else 1)) if full else (30, 10 * LOST_AFTER_S)
    with ExitStack() as undo:
        switch = undo.enter_context(open_switch(folder))

        def make_place(number):
            namespace = undo.enter_context(network_namespace(folder / f"place{number}"))
            return namespace, plug_in(namespace, switch, number)

        if separate_services:
            etcd = EtcdCluster(folder / "etcd", [(*make_place(number), (2379, 2380)) for number in (2, 3, 4)])
        else:
            etcd = Etcd(folder / "etcd", switch, SERVICES)
        s3 = s3_server(folder / "s3", *(make_place(5) if separate_services else (switch, SERVICES)), full=full)
        undo.callback(etcd.kill)
        undo.callback(s3.kill)

        def make_node(number):
            (own := folder / f"node{number}").mkdir()
            if with_lab and number == 13:
                files = [etcd.settings["etcd_certificate"], etcd.settings["etcd_key"]]
                node = undo.enter_context(_lab_on(switch, own, number, files))
            else:
                node = undo.enter_context(local_host(own, small_disk=False))
                undo.callback(node.reconfigure)  # so that it clears up without the others
                node.inner_port, node.address = PORT, plug_in(node.namespace, switch, number)
            node.id = node.node()["id"]
            return node

        def join(node):
            own = {"url": f"http://{node.address}:{PORT}", "secret": "known to all the nodes", "timeout_s": timeout_s}
            if node.emulated_twice:  # which multiplies it by ten, and must still renew its lease past a silent member
                own["timeout_s"] = timeout_s / 5
            settings = etcd.settings | own | {"lost_after_s": lost_after_s, "labels": {"address": node.address}}
            tables = variant(cluster, node) if variant else {"s3": s3.settings | {"timeout_s": timeout_s}}
            tables = {"mirror": {"timeout_s": timeout_s, "patience_s": 3 * timeout_s}} | tables
            tables = {"gateway": {"key": "the key of the secrets of all the nodes"}} | tables
            node.reconfigure(**tables | {"cluster": settings | tables.get("cluster", {}), "events": EVENTS})

        steps = [etcd.start, s3.start, *(lambda number=number: make_node(number) for number in range(11, 11 + size))]
        cluster = Cluster(at_once(lambda step: step(), steps)[2:], etcd, s3, lost_after_s)
        at_once(join, cluster.nodes)
        cluster.wait_until_whole()
        yield cluster
