"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_plugins.e2b_routes.logs import LogRoutes
from agentenv_plugins.e2b_routes.metrics import MetricRoutes
from agentenv_plugins.e2b_routes.refreshes import RefreshRoutes

AGENTENV_API = 2


@hookimpl
def agentenv_operations(sandboxes: Sandboxes, nodes: Nodes | None) -> Sequence[Operation]:
    return operations_of(LogRoutes(sandboxes), MetricRoutes(sandboxes, nodes), RefreshRoutes(sandboxes))
