"""Networking: a network namespace and a tap for each VM."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.network import Networking
from agentenv_plugins.netns.networking import NamespaceNetworking


@hookimpl
def agentenv_network(host: Host) -> Sequence[Networking]:
    return [NamespaceNetworking(host.runtime / "netns")]
