"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.network import Networking
from agentenv_host.plugin.network_extension import NetworkExtension
from agentenv_host.plugin.store import SnapshotStore
from agentenv_plugins.gateway.extension import GatewayExtension
from agentenv_plugins.gateway.settings import GatewaySettings

AGENTENV_API = 2


@hookimpl
def agentenv_settings() -> type[Settings]:
    return GatewaySettings


@hookimpl
def agentenv_network_extension(
    host: Host, network: Networking, shared: SnapshotStore | None
) -> Sequence[NetworkExtension]:
    return [GatewayExtension(host, network, shared)]
