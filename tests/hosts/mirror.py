"""One registry for all the nodes of a cluster, and what their mirrors report."""

import socket
from contextlib import contextmanager

from agentenv_plugins.mirror.files import Files
from tests.hosts.host import DOCKER_CONFIG
from tests.hosts.local import inside
from tests.images.registry import docker_config
from tests.images.registry_proxy import RegistryProxy


@contextmanager
def serving_all(registry, nodes):
    """Yields a proxy that each node finds at the first one's `registry`, in its own namespace."""
    address = nodes[0].registry
    port = int(address.rpartition(":")[2])
    for node in nodes:
        (node.home / DOCKER_CONFIG).write_text(docker_config(address))
    listeners = [inside(node.namespace, lambda: socket.create_server(("127.0.0.1", port))) for node in nodes]
    with RegistryProxy(registry, address, listeners) as proxy:
        yield proxy


def status_of(node):
    """Also while its agent is down."""
    return Files(node.runtime).read_status()


def wait_for_mirrors(nodes):
    def peers_of(node):
        return node.api("GET", "/plugins/mirror/status").raise_for_status().json()["peers"]

    nodes[0].wait(lambda: {peers_of(node) for node in nodes} == {len(nodes) - 1}, 30, "all the mirrors")
