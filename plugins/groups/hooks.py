"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_plugins.groups.members import ClusterMembers, LocalMembers
from agentenv_plugins.groups.routes import GroupRoutes

AGENTENV_API = 2


@hookimpl
def agentenv_operations(host: Host, sandboxes: Sandboxes, nodes: Nodes | None) -> Sequence[Operation]:
    members = ClusterMembers(nodes, host.timeout_scale) if nodes else LocalMembers(sandboxes)
    return operations_of(GroupRoutes(sandboxes, members))
