"""The plugin's entry point."""

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.idempotency import Database, Idempotency
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_plugins.idempotency.claims import Claims, ClusterClaims
from agentenv_plugins.idempotency.once import KeyedRequests
from agentenv_plugins.idempotency.receipts import ReceiptTable
from agentenv_plugins.idempotency.results import Results
from agentenv_plugins.idempotency.settings import IdempotencySettings

AGENTENV_API = 2


@hookimpl
def agentenv_settings() -> type[Settings]:
    return IdempotencySettings


@hookimpl
def agentenv_idempotency(host: Host, database: Database, sandboxes: Sandboxes, nodes: Nodes | None) -> Idempotency:
    claims = ClusterClaims(host, nodes) if nodes else Claims()
    return KeyedRequests(ReceiptTable(host, database), claims, Results(sandboxes, nodes))
