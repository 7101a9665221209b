"""This node's etcd session: it holds the membership lease, and keeps the view and the local templates up to date."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from agentenv_host.plugin.cluster import Names, Node
from agentenv_host.plugin.errors import AgentenvError, ConflictError, InvalidError, UnavailableError
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.etcd import CompactedError, Etcd
from agentenv_plugins.cluster.schema import Keys, Member
from agentenv_plugins.cluster.settings import ClusterSettings
from agentenv_plugins.cluster.view import View
from agentenv_plugins.cluster.watermark import Watermark

log = logging.getLogger(__name__)

RETRY_S = 0.5
TICK_S = 0.25
RENEWALS_PER_LEASE = 6
SHARED_LEASE_PERIOD_S = 600
EMPTIED = "the cluster's keys have been deleted from etcd"


class Session:
    def __init__(self, settings: ClusterSettings, timeout_scale: float, node: Node, home: Path) -> None:
        self._watermark = Watermark(home / "cluster_revision")
        self.etcd = Etcd(settings, timeout_scale)
        self.keys = Keys(settings.name)
        self.view = View(self.keys)
        self.connected = asyncio.Event()
        self.cluster_id: str | None = None
        self.on_change: Callable[[Iterable[str] | None], None] = lambda _: None
        """Called with the ids of the sandboxes whose entries have changed, or None when any may have."""
        self._settings = settings
        self._timeout_s = settings.timeout_s * timeout_scale
        self._node = node
        self._problem = "this node has not reached etcd yet"
        self._lease: int | None = None
        self._leased_at = 0.0
        self._shared_leases: dict[int, tuple[object, int]] = {}
        self._revision = 0
        self._progress = asyncio.Condition()

    def require(self) -> Etcd:
        """The etcd client. Fails at once while etcd is known to be unreachable."""
        if not self.connected.is_set():
            raise UnavailableError(self._problem, hint="running sandboxes are not affected")
        return self.etcd

    @property
    def may_fail_over(self) -> bool:
        """Whether a missing node counts as dead. After an outage of etcd, each gets a lease period to rejoin."""
        return self.connected.is_set() and time.monotonic() > self._leased_at + self._settings.lost_after_s

    async def run_forever(self) -> None:
        while True:
            try:
                await self._connect()
                await self._watch_and_renew()
            except Exception as error:
                self._disconnect(error)
            await asyncio.sleep(RETRY_S)

    async def rename(self, names: Names) -> None:
        if len(names) >= etcd.MAX_OPERATIONS:
            raise InvalidError(f"a cluster changes at most {etcd.MAX_OPERATIONS - 1} tags at once")
        folder = self.keys.templates
        changes = [
            etcd.put(folder + name, text) if text else etcd.delete(folder + name) for name, text in names.items()
        ]
        await self._wait_for_revision(
            await self.require().commit([], [*changes, etcd.put(self.keys.templates_changed, "")]) or 0
        )

    async def lease_for(self, kept_s: int) -> int:
        """Keys that are written within some minutes share a lease, so that each costs one write."""
        period = self.cluster_id, time.monotonic() // SHARED_LEASE_PERIOD_S
        if self._shared_leases.get(kept_s, (None, 0))[0] != period:
            self._shared_leases[kept_s] = period, await self.require().grant(kept_s + SHARED_LEASE_PERIOD_S)
        return self._shared_leases[kept_s][1]

    async def catch_up(self) -> None:
        """Waits until every acknowledged template change is applied here. Without etcd there are none to wait for."""
        with suppress(UnavailableError):
            (mark,) = await self.require().get(self.keys.templates_changed)
            await self._wait_for_revision(mark.revision if mark else 0)

    async def _wait_for_revision(self, revision: int) -> None:
        try:
            async with asyncio.timeout(self._timeout_s), self._progress:
                await self._progress.wait_for(lambda: self._revision >= revision)
        except TimeoutError:
            raise UnavailableError("this node has fallen behind etcd") from None

    async def _connect(self) -> None:
        await self.etcd.commit([etcd.absent(self.keys.identity)], [etcd.put(self.keys.identity, str(uuid.uuid4()))])
        (identity,) = await self.etcd.get(self.keys.identity)
        cluster_id = identity.value.decode() if identity and identity.value else ""
        self._watermark.check(cluster_id, await self.etcd.revision(self.keys.identity))
        if cluster_id != self.cluster_id:
            self._revision, self._lease = 0, None
            if (names := await self._node.introduce(cluster_id)) is not None:
                await self._publish_templates(names)
                await self._node.joined(cluster_id)
            self.cluster_id = cluster_id
        if not (self._lease and await self.etcd.renew(self._lease)):
            self._lease, self._leased_at = await self.etcd.grant(self._settings.lost_after_s), time.monotonic()
        await self._announce(self._member())
        if not self._revision:
            await self._load()
        log.info("node %s is a member of the cluster", self._node.id)
        self.connected.set()
        self.on_change(None)

    async def _watch_and_renew(self) -> None:
        """Runs both until either fails. A task group would lose a cancellation that came at that moment."""
        tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._renew_lease())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _disconnect(self, error: Exception) -> None:
        if isinstance(error, CompactedError):
            self._revision = 0
        if self.connected.is_set() or str(error) != self._problem:
            log.error("out of the cluster: %s", error, exc_info=None if isinstance(error, AgentenvError) else error)
        self.connected.clear()
        self._problem = str(error)

    async def _publish_templates(self, names: Names) -> None:
        """If the cluster has a different template under the same name, ours gets this node's id added to its tag."""
        for name, text in names.items():
            for key in (self.keys.templates + name, f"{self.keys.templates}{name}-{self._node.id}"):
                await self.etcd.commit([etcd.absent(key)], [etcd.put(key, text or "")])
                if (there := (await self.etcd.get(key))[0]) and there.value == (text or "").encode():
                    break
                log.warning("the cluster has another template %s, so this node's gets -%s", name, self._node.id)

    def _member(self) -> Member:
        node, settings = self._node, self._settings
        return Member(
            id=node.id,
            url=settings.url or "",
            platform=node.platform,
            drained=node.drained,
            labels=settings.labels,
            other_platforms=tuple(node.other_platforms),
            processor=node.processor,
        )

    async def _announce(self, member: Member) -> None:
        (known,) = await self.etcd.get(key := self.keys.members + member.id)
        if known and known.value and (url := Member.model_validate_json(known.value).url) != member.url:
            hint = "if this home is a copy of that one's, delete its file node_id"
            raise ConflictError(f"the node at {url} has the same id, {member.id}", hint=hint)
        await self.etcd.commit([], [etcd.put(key, member.model_dump_json(), self._lease or 0)])
        self._announced = member

    async def _load(self) -> None:
        revision, fresh = await self.etcd.revision(self.keys.identity), View(self.keys)
        templates: dict[str, str | None] = {}
        async for item in self.etcd.scan(self.keys.live, revision):
            templates |= fresh.apply([item]).templates
        await self._node.mirror(templates, complete=True)
        self.view.replace(fresh)
        await self._advance(revision)

    async def _watch(self) -> None:
        async for items in self.etcd.watch(self.keys.live, self._revision):
            if any(item.key == self.keys.identity for item in items):
                raise UnavailableError(EMPTIED)
            if items:
                changes = self.view.apply(items)
                if changes.templates:
                    await self._node.mirror(changes.templates, complete=False)
                self.on_change(changes.sandbox_ids)
                await self._advance(items[-1].revision)

    async def _advance(self, revision: int) -> None:
        async with self._progress:
            self._revision = revision
            self._watermark.advance(self.cluster_id or "", revision)
            self._progress.notify_all()

    async def _renew_lease(self) -> None:
        renewed_at = time.monotonic()
        while True:
            await asyncio.sleep(TICK_S)
            if (member := self._member()) != self._announced:
                await self._announce(member)
            if time.monotonic() > renewed_at + self._settings.lost_after_s / RENEWALS_PER_LEASE:
                renewed_at = time.monotonic()
                await asyncio.to_thread(self._watermark.save)
                if not await self.etcd.renew(self._lease or 0):
                    raise UnavailableError("this node's lease ran out")
