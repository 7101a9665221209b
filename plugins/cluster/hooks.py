"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.placement import Candidate
from agentenv_plugins.cluster.nodes import EtcdNodes
from agentenv_plugins.cluster.placement import by_load_and_layers
from agentenv_plugins.cluster.provider import EtcdCluster
from agentenv_plugins.cluster.removal import RemovalRoutes
from agentenv_plugins.cluster.settings import ClusterSettings

AGENTENV_API = 2


@hookimpl
def agentenv_settings() -> type[Settings]:
    return ClusterSettings


@hookimpl
def agentenv_cluster(host: Host) -> Sequence[Cluster]:
    settings = host.settings(ClusterSettings)
    return [EtcdCluster(settings, host)] if settings.etcd else []


@hookimpl
def agentenv_operations(nodes: Nodes | None) -> Sequence[Operation]:
    return operations_of(RemovalRoutes(nodes.removal if isinstance(nodes, EtcdNodes) else None))


@hookimpl(trylast=True)
def agentenv_place(candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    return by_load_and_layers(candidates)
