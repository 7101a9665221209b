"""Slots made ready ahead of need. A spare passes through up to three stages, and each saves a start more work.

1. It has its network and its disk's device. It serves any start.
2. Its VMM is running, under an id chosen ahead. It serves any new sandbox.
3. That VMM has loaded the snapshot which the last two creates both used. It serves another create like those.

A spare is in the table of slots and belongs to no sandbox, so after a crash it is removed like any leftover.
"""

import asyncio
import contextvars
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from agentenv_host import metrics
from agentenv_host.config import Config
from agentenv_host.ids import new_id
from agentenv_host.plugin.errors import AgentenvError, NotFoundError, host_failure
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.sandboxes.fitter import Berth, Fitter
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.snapshots.manifest import Platform, Size

log = logging.getLogger(__name__)

REFILL_DELAY_S = 0.05
"""The reply to the start that took a spare goes first."""
LOADED_FOR_S = 15
"""A loaded guest's clock runs while it waits, and after 20 s its kernel would take that for a lockup."""
_PROCESSORS = len(os.sched_getaffinity(0))
_FILLERS = 1 + _PROCESSORS // 8


@dataclass(frozen=True)
class Likeness:
    """What spares are made for. Any spare serves any start, but one that differs costs a few more calls."""

    platform: Platform
    size: Size
    disk_bytes: int
    egress: EgressPolicy
    snapshot_id: str | None
    """None for a boot."""


@dataclass(frozen=True)
class _Create:
    order: Hashable
    like: Likeness
    at: float


class Pool:
    """Empty until a sandbox starts. From then on it is kept full of spares like the one that started last."""

    def __init__(self, fitter: Fitter, catalog: Catalog, config: Config, is_drained: Callable[[], bool]) -> None:
        self._fitter = fitter
        self._catalog = catalog
        self._config = config
        self._scale = config.agent.timeout_scale
        self._loaded_s = LOADED_FOR_S * self._scale
        self._is_drained = is_drained
        self._likeness: Likeness | None = None
        self._without_vmm: list[Berth] = []
        self._with_vmm: list[Berth] = []
        self._loaded: dict[str, tuple[Hashable, Berth]] = {}
        self._promised: dict[str, Berth] = {}
        self._orders: dict[str, Hashable] = {}
        self._last_create: _Create | None = None
        self._repeated: _Create | None = None
        self._under_way = Counter[str]()
        self._fillers: set[asyncio.Task[None]] = set()

    @property
    def counts(self) -> tuple[int, int, int]:
        """The spares that have reached each stage."""
        vmms = len(self._with_vmm) + len(self._loaded)
        return len(self._without_vmm) + vmms, vmms, len(self._loaded)

    @property
    def is_busy(self) -> bool:
        """Making spares, or clearing slots."""
        return bool(self._fillers or self._fitter.clearing_count)

    @contextmanager
    def new_id(self, order: Hashable) -> Iterator[str]:
        """For a sandbox that is to start in the block. A VMM's unit is named after its sandbox, so if one is
        waiting, this is the id that it was started with. No id is given out twice.
        """
        berth = self._waiting_vmm(order)
        sandbox_id = berth.slot.sandbox_id if berth else new_id()
        if berth:
            self._promised[sandbox_id] = berth
        self._orders[sandbox_id] = order
        try:
            yield sandbox_id
        finally:
            del self._orders[sandbox_id]
            if unused := self._promised.pop(sandbox_id, None):
                self._fitter.abandon(unused.slot)
                self._refill()

    @asynccontextmanager
    async def berth_for(self, sandbox_id: str, platform: Platform, likeness: Likeness | None) -> AsyncIterator[Berth]:
        """Yields a spare, or else a new slot, for the block to start a VM in. If that fails the slot is released.

        Without `likeness` the VM is to have no way out, which every spare has.
        """
        try:
            with self._counted("starts"):
                berth = self._take(sandbox_id) if likeness else None
                with host_failure("start the VM"):
                    berth = berth or await self._fitter.new_berth(sandbox_id, platform)
                async with self._released_on_failure(berth):
                    await self._fitter.assign(berth, sandbox_id, platform)
                    yield berth
            if likeness:
                self._learn(self._orders.get(sandbox_id), likeness)
        finally:
            self._refill()

    async def empty(self) -> None:
        """Until the next start. Also waits for the slots that are being cleared."""
        self._likeness = self._last_create = self._repeated = None
        if self._fillers:
            await asyncio.wait(self._fillers)
        for sandbox_id in list(self._loaded):
            self._expire(sandbox_id)
        for spares in (self._without_vmm, self._with_vmm):
            while spares:
                self._fitter.abandon(spares.pop().slot)
        await self._fitter.finish_clearing()

    def _waiting_vmm(self, order: Hashable) -> Berth | None:
        for sandbox_id, (loaded_for, _) in self._loaded.items():
            if loaded_for == order:
                return self._loaded.pop(sandbox_id)[1]
        return self._with_vmm.pop(0) if self._with_vmm else None

    def _learn(self, order: Hashable, like: Likeness) -> None:
        self._likeness = like
        if order is not None and like.snapshot_id:
            before, self._last_create = self._last_create, _Create(order, like, time.monotonic())
            if before and (before.order, before.like.snapshot_id) == (order, like.snapshot_id):
                self._repeated = self._last_create

    def _expire(self, sandbox_id: str) -> None:
        if sandbox_id in self._loaded:
            self._fitter.abandon(self._loaded.pop(sandbox_id)[1].slot)
            self._refill()
        elif sandbox_id in self._promised:  # to a create that is waiting for room
            self._promised[sandbox_id].is_stale = True

    def _take(self, sandbox_id: str) -> Berth | None:
        if sandbox_id in self._promised:
            return self._promised.pop(sandbox_id)
        return self._without_vmm.pop(0) if self._without_vmm else None

    def _refill(self) -> None:
        if self._likeness and self._config.pool.slots and len(self._fillers) < _FILLERS:
            self._fillers.add(asyncio.create_task(self._fill(), context=contextvars.Context()))

    async def _fill(self) -> None:
        """Stops when the starts under way could use every processor. The end of each calls for it again."""
        try:
            await asyncio.sleep(REFILL_DELAY_S * self._scale)
            while (like := self._likeness) and self._under_way["starts"] < _PROCESSORS and not self._is_drained():
                if not await self._advance_one(like):
                    break
        except Exception as error:
            log.warning(
                "the pool is left short until the next start: %s", error, exc_info=not isinstance(error, AgentenvError)
            )
        finally:
            self._fillers.discard(asyncio.current_task())

    async def _advance_one(self, like: Likeness) -> bool:
        """Takes a spare one stage further, the latest stage first. Says whether there was any to take."""
        wanted = self._config.pool
        loaded = len(self._loaded) + self._under_way["loads"]
        vmms = loaded + len(self._with_vmm) + len(self._promised) + self._under_way["vmms"]
        slots = vmms + len(self._without_vmm) + self._under_way["slots"]
        create = self._repeated if self._repeated and time.monotonic() - self._repeated.at < self._loaded_s else None
        if create and self._with_vmm and loaded < wanted.loaded:
            await self._load(self._with_vmm.pop(), create)
        elif self._fitter.starts_vmms_ahead and self._without_vmm and vmms < wanted.vmms:
            await self._add_vmm(self._without_vmm.pop(), like)
        elif slots < wanted.slots:
            await self._add_slot(like)
        else:
            return False
        return True

    async def _add_slot(self, like: Likeness) -> None:
        with self._making("slots"):
            berth = await self._fitter.new_berth(new_id(), like.platform)
            async with self._released_on_failure(berth):
                await self._fitter.open_egress(berth, like.egress)
                await self._fitter.add_blank_disk(berth, like.disk_bytes)
        self._without_vmm.append(berth)

    async def _add_vmm(self, berth: Berth, like: Likeness) -> None:
        with self._making("vmms"):
            async with self._released_on_failure(berth):
                await self._fitter.start_vmm_ahead(berth, like.size)
        self._with_vmm.append(berth)

    async def _load(self, berth: Berth, create: _Create) -> None:
        """Once its layers are attached, the snapshot may be deleted."""
        sandbox_id = berth.slot.sandbox_id
        with self._making("loads"):
            async with self._released_on_failure(berth), self._catalog.hold() as hold:
                try:
                    snapshot = await hold.get(create.like.snapshot_id or "")
                except NotFoundError:
                    self._repeated = None
                    self._with_vmm.append(berth)
                    return
                await self._fitter.assign(berth, sandbox_id, create.like.platform)
                await self._fitter.load_ahead(berth, snapshot, create.like.size)
        self._loaded[sandbox_id] = create.order, berth
        asyncio.get_running_loop().call_later(self._loaded_s, self._expire, sandbox_id)

    @contextmanager
    def _making(self, kind: str) -> Iterator[None]:
        with self._counted(kind), metrics.operation("prepare"), host_failure("make a spare slot"):
            yield

    @asynccontextmanager
    async def _released_on_failure(self, berth: Berth) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self._fitter.release(berth.slot)
            raise

    @contextmanager
    def _counted(self, kind: str) -> Iterator[None]:
        self._under_way[kind] += 1
        try:
            yield
        finally:
            self._under_way[kind] -= 1
