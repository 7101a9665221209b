"""The routes under /events/webhooks. No reply has a webhook's secret."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Annotated, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from yarl import URL

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import ConflictError, NotFoundError, UnavailableError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.operations import Body, Call, Name, moment, operation
from agentenv_host.plugin.tasks import uninterrupted
from agentenv_plugins.events.payload import EventType
from agentenv_plugins.events.peers import Peers
from agentenv_plugins.events.receiver import check_destination
from agentenv_plugins.events.settings import EventSettings
from agentenv_plugins.events.webhook import Webhook
from agentenv_plugins.events.webhooks import Webhooks

log = logging.getLogger(__name__)

REFRESH_PATH = "/events/node/webhooks"
ResultT = TypeVar("ResultT")


def _checked_url(text: str) -> str:
    try:
        is_valid = (url := URL(text)).scheme in ("http", "https") and url.raw_host and url.port
    except ValueError:
        is_valid = False
    if not is_valid or not text.isprintable() or " " in text:
        raise ValueError("it must be an http or https URL")
    return text


Url = Annotated[str, Field(max_length=2048), AfterValidator(_checked_url)]
Types = Annotated[
    tuple[EventType, ...], Field(min_length=1, max_length=64), AfterValidator(lambda given: tuple(dict.fromkeys(given)))
]
Secret = Annotated[str, Field(min_length=1, max_length=1024)]


class NewWebhook(Body):
    name: Name
    url: Url
    events: Types
    signature_secret: Secret
    enabled: bool = True


class WebhookChanges(Body):
    model_config = ConfigDict(extra="forbid")  # or a misspelt field would look changed
    name: Name | None = None
    url: Url | None = None
    events: Types | None = None
    signature_secret: Secret | None = None
    enabled: bool | None = None


class _Reply(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class DescribedWebhook(_Reply):
    id: str
    team_id: str
    name: str
    url: str
    events: tuple[str, ...]
    enabled: bool
    created_at: datetime

    @classmethod
    def of(cls, webhook: Webhook) -> Self:
        return cls(
            id=webhook.id,
            team_id=webhook.team,
            name=webhook.name,
            url=webhook.url,
            events=webhook.types,
            enabled=bool(webhook.enabled_at),
            created_at=moment(webhook.created_at),
        )


class WebhookBacklog(_Reply):
    webhook_id: str
    pending: int
    last_failure: str | None


class WebhookRoutes:
    def __init__(self, host: Host, webhooks: Webhooks, peers: Peers) -> None:
        self._host = host
        self._webhooks = webhooks
        self._peers = peers

    @operation("POST", "/events/webhooks", status=201, access=Access.TEAM)
    async def create(self, call: Call, body: NewWebhook) -> DescribedWebhook:
        """Have the team's lifecycle events sent to a URL, from now on."""

        async def add(existing: list[Webhook]) -> Webhook:
            if len(existing) >= (most := self._host.settings(EventSettings).max_webhooks):
                raise ConflictError(f"a team may have {most} webhooks", hint="delete one, or raise events.max_webhooks")
            await self._check(body.url)
            webhook = Webhook(
                id=str(uuid.uuid4()),
                team=call.caller.team,
                name=body.name,
                url=body.url,
                types=body.events,
                secret=body.signature_secret,
                created_at=(now := time.time()),
                enabled_at=now if body.enabled else None,
            )
            await self._webhooks.store.put(webhook)
            return webhook

        return DescribedWebhook.of(await self._change(call, add))

    @operation("GET", "/events/webhooks", status=200, access=Access.TEAM)
    async def search(self, call: Call) -> list[DescribedWebhook]:
        """List the team's webhooks, oldest first."""
        return [DescribedWebhook.of(each) for each in await self._current(call)]

    @operation("GET", "/events/webhooks/{id}", status=200, access=Access.TEAM)
    async def get(self, call: Call) -> DescribedWebhook:
        """Describe a webhook."""
        return DescribedWebhook.of(_named(call, await self._current(call)))

    @operation("PATCH", "/events/webhooks/{id}", status=200, access=Access.TEAM)
    async def update(self, call: Call, body: WebhookChanges) -> DescribedWebhook:
        """Change the fields that are given. Disabling a webhook drops what it has not been sent yet."""

        async def replace(existing: list[Webhook]) -> Webhook:
            before = _named(call, existing)
            if body.url:
                await self._check(body.url)
            given = {"name": body.name, "url": body.url, "types": body.events, "secret": body.signature_secret}
            changes: dict[str, object] = {field: value for field, value in given.items() if value}
            if body.enabled is not None:
                changes["enabled_at"] = (before.enabled_at or time.time()) if body.enabled else None
            await self._webhooks.store.put(webhook := before.model_copy(update=changes))
            return webhook

        return DescribedWebhook.of(await self._change(call, replace))

    @operation("DELETE", "/events/webhooks/{id}", status=200, access=Access.TEAM)
    async def delete(self, call: Call) -> None:
        """Delete a webhook, and what it has not been sent yet."""
        await self._change(call, lambda existing: self._webhooks.store.delete(_named(call, existing)))

    @operation("GET", "/events/backlog", status=200, access=Access.TEAM)
    async def backlog(self, call: Call) -> list[WebhookBacklog]:
        """For each enabled webhook of the team: how many events it is still owed, and why its last try failed."""
        theirs = await asyncio.gather(*(self._peers.post(each, REFRESH_PATH) for each in self._peers.others()))
        totals = {each.webhook_id: each for each in await self.refresh(call)}
        for part in (WebhookBacklog.model_validate(each) for reply in theirs for each in reply):
            if total := totals.get(part.webhook_id):
                total.pending, total.last_failure = (
                    total.pending + part.pending,
                    total.last_failure or part.last_failure,
                )
        return list(totals.values())

    @operation("POST", REFRESH_PATH, status=200, access=Access.TEAM)
    async def refresh(self, call: Call) -> list[WebhookBacklog]:
        """For the nodes of a cluster: read the team's webhooks again, and give this node's part of their backlog."""
        await self._current(call)
        return [
            WebhookBacklog(
                webhook_id=sender.webhook.id, pending=await sender.queue.pending(), last_failure=sender.last_failure
            )
            for sender in self._webhooks.senders(call.caller.team)
        ]

    async def _check(self, url: str) -> None:
        await check_destination(url, self._host.settings(EventSettings).allowed_ranges, self._host.timeout_scale)

    async def _current(self, call: Call) -> list[Webhook]:
        return await uninterrupted(self._webhooks.current(call.caller.team))

    async def _change(self, call: Call, change: Callable[[list[Webhook]], Awaitable[ResultT]]) -> ResultT:
        async def change_and_tell() -> ResultT:
            async with self._webhooks.of(call.caller.team) as existing:
                result = await change(existing)
            await asyncio.gather(*map(self._tell, self._peers.others()))
            return result

        return await uninterrupted(change_and_tell())  # so that the senders always match what is stored

    async def _tell(self, node_id: str) -> None:
        try:
            await self._peers.post(node_id, REFRESH_PATH)
        except UnavailableError as error:
            log.warning("a change of a webhook is left for a node to find by itself: %s", error)


def _named(call: Call, webhooks: Sequence[Webhook]) -> Webhook:
    for webhook in webhooks:
        if webhook.id == call.id:
            return webhook
    raise NotFoundError(f"webhook {call.id[:64]!r} was not found")
