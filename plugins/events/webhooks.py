"""Each team's webhooks, with a running sender for each that is enabled."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.idempotency import Database
from agentenv_plugins.events.queue import Queue
from agentenv_plugins.events.receiver import Receiver
from agentenv_plugins.events.sender import Sender
from agentenv_plugins.events.settings import EventSettings
from agentenv_plugins.events.webhook import Webhook
from agentenv_plugins.events.webhook_store import LocalWebhooks

log = logging.getLogger(__name__)

REFRESH_EVERY_S = 60


class Webhooks:
    def __init__(self, host: Host, database: Database, store: LocalWebhooks) -> None:
        self.store = store
        self._host = host
        self._database = database
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._senders = defaultdict[str, dict[str, Sender]](dict)
        self._is_closed = False

    async def start(self) -> None:
        """From the database alone, since a cluster's store may be out of reach."""
        for team in await self.store.known_teams():
            await self._match_senders(team)

    async def close(self) -> None:
        self._is_closed = True
        for sender in [sender for senders in self._senders.values() for sender in senders.values()]:
            await sender.close()

    def senders(self, team: str) -> list[Sender]:
        return list(self._senders[team].values())

    def has_senders(self, team: str) -> bool:
        """Any thread may ask."""
        return bool(self._senders.get(team))

    def wake(self, team: str, types: Collection[str]) -> None:
        for sender in self.senders(team):
            if any(each in sender.webhook.types for each in types):
                sender.has_news.set()

    @asynccontextmanager
    async def of(self, team: str) -> AsyncIterator[list[Webhook]]:
        """The team's webhooks as they are now. The block may change them through `store`."""
        async with self._turns[team]:
            try:
                await self.store.refresh(team)
                yield await self.store.known(team)
            finally:
                await self._match_senders(team)

    async def current(self, team: str) -> list[Webhook]:
        async with self.of(team) as webhooks:
            return webhooks

    async def refresh_all(self) -> float:
        """Catches up with the changes that this node was not told of. Returns when to do it again."""
        for team in await self.store.teams():
            try:
                await self.current(team)
            except AgentenvError as error:
                log.error("cannot refresh the webhooks of team %s: %s", team, error)
        return REFRESH_EVERY_S

    async def _match_senders(self, team: str) -> None:
        wanted, senders = (
            {each.id: each for each in await self.store.known(team) if each.enabled_at},
            self._senders[team],
        )
        for webhook_id in [key for key, sender in senders.items() if sender.webhook != wanted.get(key)]:
            await senders.pop(webhook_id).close()
        allowed = self._host.settings(EventSettings).allowed_ranges
        for webhook in wanted.values():
            if webhook.id not in senders and not self._is_closed:
                receiver = Receiver(webhook, allowed, self._host.timeout_scale)
                senders[webhook.id] = Sender(webhook, Queue(self._database, webhook), receiver)
