"""Slots made ready ahead of need. A spare passes through up to three stages, and each saves a start more work.

1. It has its network and its disk's device. It serves any start.
2. Its VMM is running, under an id chosen ahead. A new sandbox gets that id. A VM that has one already takes the
   VMM too, if the supervisor can give that an alias.
3. That VMM has loaded the snapshot which the last two creates both used. It serves another create like those.

The slot of a VM that has ended is wiped, and is a spare again at the first stage.

A spare is in the table of slots and nothing else refers to it, so after a crash it is removed like any leftover.
"""

import asyncio
import contextvars
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from agentenv_host.plugin.errors import AgentenvError, NotFoundError, host_failure
from agentenv_host.plugin.manifest import Platform, Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.network_extension import Egress
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state import metrics
from agentenv_host.state.config import Config
from agentenv_host.state.ids import new_id
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.provisioner import Provisioner
from agentenv_host.vm.slots import VmResources
from agentenv_host.vm.teardown import Teardown

log = logging.getLogger(__name__)

REFILL_DELAY_S = 0.05
"""The reply to the start that took a spare goes first."""
LOADED_FOR_S = 15
"""A loaded guest's clock runs while it waits, and after 20 s its kernel would take that for a lockup."""
SURPLUS_FOR_S = 60
"""Spares beyond the setting are kept for as long as demand has needed them this recently."""
_PROCESSORS = len(os.sched_getaffinity(0))
_FILLERS = 1 + _PROCESSORS // 8


@dataclass(frozen=True)
class SpareProfile:
    """What spares are made for. Any spare serves any start, but one that differs costs a few more calls."""

    platform: Platform
    size: Size
    disk_bytes: int
    egress: EgressPolicy
    snapshot_id: str | None
    """None for a boot, or for memory and disks from different snapshots."""


@dataclass
class Reservation:
    id: str
    is_published: bool = False
    """Set once clients or observers may have seen the id, which is then never given out again."""


@dataclass(frozen=True)
class _Create:
    key: Hashable
    like: SpareProfile
    at: float


class Pool:
    """Empty until a VM starts. From then on it is kept full of spares like the one that started last."""

    def __init__(
        self, provisioner: Provisioner, teardown: Teardown, catalog: Catalog, admission: Admission, config: Config
    ) -> None:
        self._provisioner = provisioner
        self._teardown = teardown
        self._catalog = catalog
        self._config = config
        self._scale = config.agent.timeout_scale
        self._loaded_s = LOADED_FOR_S * self._scale
        self._admission = admission
        self._profile: SpareProfile | None = None
        self._without_vmm: list[VmResources] = []
        self._with_vmm: list[VmResources] = []
        self._loaded: dict[str, tuple[Hashable, VmResources]] = {}
        self._reserved: dict[str, VmResources] = {}
        self._keys: dict[str, Hashable] = {}
        self._last_create: _Create | None = None
        self._repeated: _Create | None = None
        self._under_way = Counter[str]()
        self._fewest_spares = 0
        self._fillers: set[asyncio.Task[None]] = set()

    @property
    def counts(self) -> tuple[int, int, int]:
        """The spares that have reached each stage."""
        vmms = len(self._with_vmm) + len(self._loaded)
        return len(self._without_vmm) + vmms, vmms, len(self._loaded)

    @property
    def is_busy(self) -> bool:
        """Making spares, or clearing slots."""
        return bool(self._fillers or self._teardown.is_busy)

    @contextmanager
    def reserve_id(self, key: Hashable) -> Iterator[Reservation]:
        """For a new VM that may start in the block. Equal keys are likely to lead to the same snapshot.

        A unit cannot be renamed, so if a VMM is waiting this is its id. If no start takes that spare, it goes back.
        """
        spare = self._waiting_vmm(key)
        reservation = Reservation(vm_id := spare.slot.vm_id if spare else new_id())
        if spare:
            self._reserved[vm_id] = spare
        self._keys[vm_id] = key
        try:
            yield reservation
        finally:
            del self._keys[vm_id]
            if unused := self._reserved.pop(vm_id, None):
                self._put_back(unused, key, is_published=reservation.is_published)

    @asynccontextmanager
    async def resources_for(
        self, vm_id: str, platform: Platform, profile: SpareProfile | None
    ) -> AsyncIterator[VmResources]:
        """Yields a spare, or else a new slot, for the block to start a VM in. If that fails the slot is released.

        Without `profile` the VM is to have no way out, so it gets no spare: they all have one.
        """
        try:
            with self._counted("starts"), host_failure("start the VM"):
                spare = self._take(vm_id, platform) if profile else None
                self._fewest_spares = min(self._fewest_spares, self.counts[0])
                resources = spare or await self._provisioner.new_slot(vm_id, platform)
                async with self._provisioner.released_on_failure(resources.slot):
                    await self._provisioner.assign(resources, vm_id, platform)
                async with self._provisioner.released_on_failure(resources.slot):  # which now has the VM's id
                    yield resources
            if profile:
                self._learn(self._keys.get(vm_id), profile)
        finally:
            self._refill()

    async def recycle(self, used: VmResources) -> None:
        """Makes a spare of the slot of a VM that has ended, or else clears it."""
        spare = None
        try:
            if self._profile and self._config.pool.slots and used.egress:
                with self._counted("slots"), host_failure("wipe a slot"):
                    spare = await self._provisioner.wipe(used, self._profile.disk_bytes)
        except AgentenvError as error:
            log.warning("slot %d is not used again: %s", used.slot.number, error)
        finally:
            if spare and self._profile:
                self._without_vmm.append(spare)
                self._catalog.note_release()
            else:
                await self._teardown.clear(used.slot)
            self._refill()

    async def shrink(self) -> float:
        """A periodic task. Removes the surplus spares that no start has needed since its last run."""
        for _ in range(min(self._fewest_spares - self._config.pool.slots, len(self._without_vmm))):
            self._teardown.release_later(self._without_vmm.pop(0).slot)
        self._fewest_spares = self.counts[0]
        return SURPLUS_FOR_S * self._scale

    async def empty(self) -> None:
        """Until the next start. Also waits for the slots that are being cleared."""
        self._profile = self._last_create = self._repeated = None
        self._fewest_spares = 0
        if self._fillers:
            await asyncio.wait(self._fillers)
        for vm_id in list(self._loaded):
            self._expire(vm_id)
        for spares in (self._without_vmm, self._with_vmm):
            while spares:
                self._teardown.release_later(spares.pop().slot)
        await self._teardown.finish()

    def _waiting_vmm(self, key: Hashable) -> VmResources | None:
        for vm_id, (loaded_for, _) in self._loaded.items():
            if loaded_for == key:
                return self._loaded.pop(vm_id)[1]
        return self._with_vmm.pop(0) if self._with_vmm else None

    def _put_back(self, spare: VmResources, key: Hashable, *, is_published: bool) -> None:
        if is_published or spare.is_stale or not self._profile:
            self._teardown.release_later(spare.slot)
            self._refill()
        elif spare.loaded_id:
            self._loaded[spare.slot.vm_id] = key, spare
        else:
            self._with_vmm.insert(0, spare)

    def _learn(self, key: Hashable, like: SpareProfile) -> None:
        self._profile = like
        if key is not None and like.snapshot_id and self._provisioner.suits_waiting_vmms(like.platform):
            before, self._last_create = self._last_create, _Create(key, like, time.monotonic())
            if before and (before.key, before.like.snapshot_id) == (key, like.snapshot_id):
                self._repeated = self._last_create

    def _expire(self, vm_id: str) -> None:
        if vm_id in self._loaded:
            self._teardown.release_later(self._loaded.pop(vm_id)[1].slot)
            self._refill()
        elif vm_id in self._reserved:  # to a create that is waiting for room
            self._reserved[vm_id].is_stale = True

    def _take(self, vm_id: str, platform: Platform) -> VmResources | None:
        if vm_id in self._reserved:
            return self._reserved.pop(vm_id)
        can_alias = self._provisioner.renames_vmms and self._provisioner.suits_waiting_vmms(platform)
        if vm_id not in self._keys and can_alias and self._with_vmm:
            return self._with_vmm.pop(0)
        return self._without_vmm.pop(0) if self._without_vmm else None

    def _refill(self) -> None:
        if self._profile and self._config.pool.slots and len(self._fillers) < _FILLERS:
            self._fillers.add(asyncio.create_task(self._fill(), context=contextvars.Context()))

    async def _fill(self) -> None:
        """Stops when the starts under way could use every processor. The end of each calls for it again."""
        try:
            await asyncio.sleep(REFILL_DELAY_S * self._scale)
            while (like := self._profile) and self._under_way["starts"] < _PROCESSORS and not self._admission.drained:
                if not await self._advance_one(like):
                    break
        except Exception as error:
            log.warning(
                "the pool is left short until the next start: %s", error, exc_info=not isinstance(error, AgentenvError)
            )
        finally:
            self._fillers.discard(asyncio.current_task())

    async def _advance_one(self, like: SpareProfile) -> bool:
        """Takes a spare one stage further, the latest stage first. Says whether there was any to take."""
        wanted = self._config.pool
        loaded = len(self._loaded) + self._under_way["loads"]
        vmms = loaded + len(self._with_vmm) + len(self._reserved) + self._under_way["vmms"]
        slots = vmms + len(self._without_vmm) + self._under_way["slots"]
        create = self._repeated if self._repeated and time.monotonic() - self._repeated.at < self._loaded_s else None
        if create and self._with_vmm and loaded < wanted.loaded:
            await self._load(self._with_vmm.pop(), create)
        elif self._provisioner.starts_vmms_ahead and self._without_vmm and vmms < wanted.vmms:
            await self._add_vmm(self._without_vmm.pop(), like)
        elif slots < wanted.slots:
            await self._add_slot(like)
        else:
            return False
        return True

    async def _add_slot(self, like: SpareProfile) -> None:
        with self._making("slots"):
            spare = await self._provisioner.new_slot(new_id(), like.platform)
            async with self._provisioner.released_on_failure(spare.slot):
                await self._provisioner.open_egress(spare, Egress(like.egress))
                await self._provisioner.add_blank_disk(spare, like.disk_bytes)
        self._without_vmm.append(spare)

    async def _add_vmm(self, spare: VmResources, like: SpareProfile) -> None:
        with self._making("vmms"):
            async with self._provisioner.released_on_failure(spare.slot):
                await self._provisioner.start_vmm_ahead(spare, like.size)
        self._with_vmm.append(spare)

    async def _load(self, spare: VmResources, create: _Create) -> None:
        """Once its layers are attached, the snapshot may be deleted."""
        vm_id = spare.slot.vm_id
        with self._making("loads"):
            async with self._provisioner.released_on_failure(spare.slot), self._catalog.lease() as lease:
                try:
                    snapshot = await lease.get(create.like.snapshot_id or "")
                except NotFoundError:
                    self._repeated = None
                    self._with_vmm.append(spare)
                    return
                await self._provisioner.assign(spare, vm_id, create.like.platform)
                await self._provisioner.load_ahead(spare, snapshot, create.like.size)
        self._loaded[vm_id] = create.key, spare
        asyncio.get_running_loop().call_later(self._loaded_s, self._expire, vm_id)

    @contextmanager
    def _making(self, kind: str) -> Iterator[None]:
        with self._counted(kind), metrics.operation("prepare"), host_failure("make a spare slot"):
            yield

    @contextmanager
    def _counted(self, kind: str) -> Iterator[None]:
        self._under_way[kind] += 1
        try:
            yield
        finally:
            self._under_way[kind] -= 1
