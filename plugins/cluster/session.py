"""This node's etcd session: it holds the membership lease, and keeps the view and the local templates up to date."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from agentenv_host.plugin.cluster import Names, Node
from agentenv_host.plugin.errors import AgentenvError, ConflictError, InvalidError, UnavailableError
from agentenv_host.plugin.periodic import repeat
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.etcd import Etcd, Item
from agentenv_plugins.cluster.feeds import Feed
from agentenv_plugins.cluster.leases import SharedLeases
from agentenv_plugins.cluster.schema import PROTOCOL, Keys, Member, Owner
from agentenv_plugins.cluster.settings import ClusterSettings
from agentenv_plugins.cluster.view import View
from agentenv_plugins.cluster.watermark import Watermark

log = logging.getLogger(__name__)

RETRY_S = 0.5
TICK_S = 0.25
RENEWALS_PER_LEASE = 6
MAX_RENAMED = 127
EMPTIED = "the cluster's keys have been deleted from etcd"


class Session:
    def __init__(self, settings: ClusterSettings, timeout_scale: float, node: Node, home: Path) -> None:
        self._watermark = Watermark(home / "cluster_revision")
        self.keys = keys = Keys(settings.name)
        self.etcd = Etcd(settings, timeout_scale, keys.receipts_of(node.id))
        self.view = View(keys)
        self.connected = asyncio.Event()
        self.cluster_id: str | None = None
        self.services: dict[str, str] = {}
        self.on_connect: Callable[[], None] = lambda: None
        self.on_change: Callable[[Iterable[str]], None] = lambda _: None
        """Called with the sandboxes whose rows in this node's index have changed."""
        self.on_doubt: Callable[[Iterable[str] | None], None] = lambda _: None
        """Called with sandboxes whose entries may have changed without their index, or None when any may have."""
        self._settings = settings
        self._timeout_s = settings.timeout_s * timeout_scale
        self._node = node
        self._problem = "this node has not reached etcd yet"
        self._lease: int | None = None
        self._leased_at = 0.0
        self._shared_leases = SharedLeases(self.etcd, keys.leases)
        self._names = Feed(self.etcd, keys.names, self._apply_names)
        self._feeds = (
            Feed(self.etcd, keys.membership, self._apply_membership),
            Feed(self.etcd, etcd.under(keys.index_of(node.id)), self._apply_index),
            self._names,
        )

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
                while True:
                    await self._watch_and_renew()
            except Exception as error:
                self._disconnect(error)
            await asyncio.sleep(RETRY_S)

    async def rename(self, names: Names) -> None:
        if len(names) > MAX_RENAMED:
            raise InvalidError(f"a cluster changes at most {MAX_RENAMED} tags at once")
        folder = self.keys.templates
        changes = [
            etcd.put(folder + name, text) if text else etcd.delete(folder + name) for name, text in names.items()
        ]
        await self._wait_for_names(
            await self.require().commit([], [*changes, etcd.put(self.keys.templates_changed, "")]) or 0
        )

    async def lease_for(self, kept_s: int) -> int:
        self.require()
        return await self._shared_leases.lease_for(kept_s)

    async def catch_up(self) -> None:
        """Waits until every acknowledged template change is applied here. Without etcd there are none to wait for."""
        with suppress(UnavailableError):
            await self.require_templates()

    async def require_templates(self) -> None:
        """As `catch_up`, but fails without etcd."""
        (mark,) = await self.require().get(self.keys.templates_changed)
        await self._wait_for_names(mark.revision if mark else 0)

    async def _wait_for_names(self, revision: int) -> None:
        try:
            async with asyncio.timeout(2 * self._timeout_s):  # in which a watch moves to another member
                await self._names.wait_for(revision)
        except TimeoutError:
            raise UnavailableError("this node has fallen behind etcd") from None

    # Joining.

    async def _connect(self) -> None:
        keys, is_new = self.keys, False
        if not (cluster_id := await self._read_identity()):
            await self.etcd.commit([etcd.absent(keys.identity)], [etcd.put(keys.identity, str(uuid.uuid4()))])
            cluster_id = await self._read_identity()
        if cluster_id != self.cluster_id:
            self._lease = None
            self._shared_leases.forget()
            for feed in self._feeds:
                feed.revision = 0
            if is_new := (names := await self._node.introduce(cluster_id)) is not None:
                await self._publish_templates(names or {})
                await self._node.joined(cluster_id)
            self.cluster_id = cluster_id
        await self._undo_removal()
        if not (self._lease and await self.etcd.renew(self._lease)):
            self._lease, self._leased_at = await self.etcd.grant(self._settings.lost_after_s), time.monotonic()
        await self._announce(self._member())
        owner = keys.owners + self._node.id
        await self.etcd.commit([etcd.absent(owner)], [etcd.put(owner, Owner(indexed=is_new).model_dump_json())])
        for feed in self._feeds:
            if not (feed is self._names and feed.revision):  # the others are small, and must be current to act on
                await feed.load()
        log.info("node %s is a member of the cluster", self._node.id)
        self.connected.set()
        self.on_connect()

    async def _read_identity(self) -> str:
        """Raises if etcd has been restored from a backup."""
        if seen := max(feed.revision for feed in self._feeds):
            self._watermark.advance(self.cluster_id or "", seen)
        (identity,) = await self.etcd.get(self.keys.identity)
        cluster_id = identity.value.decode() if identity and identity.value else ""
        await self._watermark.check(cluster_id, lambda: self.etcd.revision(self.keys.identity))
        return cluster_id

    async def _check_identity(self) -> None:
        if await self._read_identity() != self.cluster_id:
            raise UnavailableError(EMPTIED)

    def _disconnect(self, error: Exception) -> None:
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

    async def _undo_removal(self) -> None:
        (mark,) = await self.etcd.get(self.keys.removed + self._node.id)
        if mark:
            await self._node.renew_pins()
            await self.etcd.commit([etcd.unchanged(mark.key, mark.revision)], [etcd.delete(mark.key)])
            log.warning("this node had been removed from the cluster, and has checked all that it had stored")

    def _member(self) -> Member:
        node, settings = self._node, self._settings
        return Member(
            id=node.id,
            url=settings.url or "",
            platform=node.platform,
            drained=node.drained,
            labels=settings.labels,
            services=self.services,
            other_platforms=tuple(node.other_platforms),
            processor=node.processor,
            protocol=PROTOCOL,
        )

    async def _announce(self, member: Member) -> None:
        (known,) = await self.etcd.get(key := self.keys.members + member.id)
        if known and known.value and (url := Member.model_validate_json(known.value).url) != member.url:
            hint = "if this home is a copy of that one's, delete its file node_id"
            raise ConflictError(f"the node at {url} has the same id, {member.id}", hint=hint)
        is_not_removed = etcd.absent(self.keys.removed + member.id)
        if not await self.etcd.commit([is_not_removed], [etcd.put(key, member.model_dump_json(), self._lease or 0)]):
            raise UnavailableError("this node has been removed")
        self._announced = member

    # As a member.

    async def _watch_and_renew(self) -> None:
        """Until a part fails, or other keys must be watched. A task group would lose a cancellation at that moment."""
        feeds, changed = list(self._feeds), self.view.released_member_changed
        changed.clear()
        if self.view.has_released_member:  # which may take or end our sandboxes, and does not tell our index
            feeds.append(entries := Feed(self.etcd, etcd.under(self.keys.entries), self._apply_entries))
            entries.revision = await self.etcd.revision(self.keys.identity)
        self.on_doubt(None)
        watches = [feed.follow(self._check_identity) for feed in feeds]
        revoking = repeat("revoke overdue leases", self._shared_leases.revoke_overdue)
        parts = *watches, self._renew_lease(), revoking, changed.wait()
        tasks = [asyncio.create_task(part) for part in parts]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _apply_membership(self, items: Sequence[Item], *, complete: bool) -> None:
        if not complete and any(item.key == self.keys.identity for item in items):
            raise UnavailableError(EMPTIED)
        self.view.apply_membership(items, complete=complete)

    async def _apply_index(self, items: Sequence[Item], *, complete: bool) -> None:
        self.on_change(self.view.apply_index(items, complete=complete))

    async def _apply_entries(self, items: Sequence[Item], *, complete: bool) -> None:
        self.on_doubt(None if complete else [item.key.removeprefix(self.keys.entries) for item in items])

    async def _apply_names(self, items: Sequence[Item], *, complete: bool) -> None:
        renames = {
            item.revision for item in items if item.key == self.keys.templates_changed and item.value is not None
        }
        if complete or any(item.value is None and item.revision not in renames for item in items):
            await self._check_identity()  # or an etcd that has been emptied would take this node's templates with it
        folder = self.keys.templates
        ours = [item for item in items if item.key.startswith(folder)]
        names = {item.key.removeprefix(folder): item.value.decode() if item.value else None for item in ours}
        if names or complete:
            await self._node.mirror(names, complete=complete)

    async def _renew_lease(self) -> None:
        renewed_at = 0.0
        while True:
            if (member := self._member()) != self._announced:
                await self._announce(member)
            if time.monotonic() > renewed_at + self._settings.lost_after_s / RENEWALS_PER_LEASE:
                renewed_at = time.monotonic()
                if not await self.etcd.renew(self._lease or 0):
                    raise UnavailableError("this node's lease ran out")
                self._watermark.advance(self.cluster_id or "", await self.etcd.revision(self.keys.identity))
                await asyncio.to_thread(self._watermark.save)
            await asyncio.sleep(TICK_S)
