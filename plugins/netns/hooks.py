"""The plugin's entry point. It is not the package itself, so that the network daemon imports none of the agent."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.network import Networking
from agentenv_plugins.netns.networking import NamespaceNetworking
from agentenv_plugins.netns.settings import NetnsSettings


@hookimpl
def agentenv_settings() -> type[Settings]:
    return NetnsSettings


@hookimpl
def agentenv_network(host: Host) -> Sequence[Networking]:
    return [NamespaceNetworking(host)]
