"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.idempotency import Database
from agentenv_host.plugin.outbox import Outbox
from agentenv_host.plugin.store import SnapshotStore
from agentenv_plugins.events.outbox import EventOutbox
from agentenv_plugins.events.settings import EventSettings

AGENTENV_API = 2


@hookimpl
def agentenv_settings() -> type[Settings]:
    return EventSettings


@hookimpl
def agentenv_outbox(host: Host, database: Database, shared: SnapshotStore | None) -> Sequence[Outbox]:
    return [EventOutbox(host, database, shared)]
