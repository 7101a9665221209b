"""The plugin's outbox: stores each event with its change, and runs the background tasks."""

import asyncio
import time
from collections.abc import Sequence
from sqlite3 import Connection

from agentenv_host.plugin.host import Host
from agentenv_host.plugin.idempotency import Database, Write
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.outbox import LifecycleEvent, Outbox
from agentenv_host.plugin.periodic import repeat
from agentenv_host.plugin.store import SnapshotStore
from agentenv_plugins.events import event_table
from agentenv_plugins.events.event_routes import EventRoutes
from agentenv_plugins.events.payload import payloads_of
from agentenv_plugins.events.peers import Peers
from agentenv_plugins.events.schema import create_tables
from agentenv_plugins.events.settings import EventSettings
from agentenv_plugins.events.webhook_routes import WebhookRoutes
from agentenv_plugins.events.webhook_store import LocalWebhooks, SharedWebhooks
from agentenv_plugins.events.webhooks import Webhooks


class EventOutbox(Outbox):
    name = "events"

    def __init__(self, host: Host, database: Database, shared: SnapshotStore | None) -> None:
        key = host.settings(EventSettings).key
        store = SharedWebhooks(database, shared, key) if shared else LocalWebhooks(database)
        self._host = host
        self._database = database
        self._events = event_table.EventTable(host, database)
        self._webhooks = Webhooks(host, database, store)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._database.run(create_tables)
        await self._webhooks.start()
        periodic = {"expire events": self._events.expire, "refresh the webhooks": self._webhooks.refresh_all}
        self._tasks = [asyncio.create_task(repeat(doing, step)) for doing, step in periodic.items()]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._webhooks.close()

    def write(self, event: LifecycleEvent) -> Write:
        loop, payloads = asyncio.get_running_loop(), list(payloads_of(event, at := time.time()))

        def insert(db: Connection) -> None:
            event_table.insert(db, event.sandbox, payloads, at)
            # Whatever a sender asks of the database from here on comes after this transaction.
            if self._webhooks.has_senders(event.sandbox.team):
                loop.call_soon_threadsafe(self._webhooks.wake, event.sandbox.team, [each.type for each in payloads])

        return insert

    def operations(self, nodes: Nodes | None) -> Sequence[Operation]:
        peers = Peers(nodes, self._host.timeout_scale)
        return operations_of(EventRoutes(self._events, peers), WebhookRoutes(self._host, self._webhooks, peers))
