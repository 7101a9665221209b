"""VMs that belong to no sandbox, in which templates are built and captured."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.manifest import Defaults, Manifest, Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.startup import Starter
from agentenv_host.state import metrics
from agentenv_host.state.ids import new_id, new_token
from agentenv_host.templates.single_flight import SingleFlight
from agentenv_host.vm.capture import Capturer, Lineage
from agentenv_host.vm.envd_client import Identity
from agentenv_host.vm.launcher import Launcher
from agentenv_host.vm.running import RunningVm
from agentenv_host.vm.spec import VmSpec

log = logging.getLogger(__name__)


class BuildVm:
    def __init__(self, vm: RunningVm, spec: VmSpec, capturer: Capturer, lease: Lease) -> None:
        self._vm = vm
        self._identity = spec.identity
        self._capturer = capturer
        self._lineage = Lineage(spec.snapshot.id, spec.restored.id if spec.restored else None)
        self._lease = lease

    async def warm_up(self) -> None:
        await self._vm.while_alive(self._vm.envd.warm_up(self._identity))

    async def execute(self, command: Command, on_output: Callable[[bytes], None]) -> int:
        """Returns its exit status. Cancelling this leaves it running."""
        return await self._vm.while_alive(self._vm.envd.run(self._identity, command, on_output))

    async def start_with(self, starter: Starter) -> None:
        await starter.start(self._vm)
        await starter.wait_until_ready(self._vm)

    async def capture_disk(self) -> Snapshot:
        """As an image of its root disk. The VM runs on."""
        async with self._capturer.capture(
            self._vm, self._lineage, self._identity.defaults, self._lease, memory=False
        ) as captured:
            image = await self._lease.add(lambda _: captured.snapshot.manifest.as_image())
        self._lineage = Lineage(image.id, None)  # so that compaction, which would unshare layers, finds no chain
        return image

    async def capture_memory(self) -> Snapshot:
        """With its disk synced. The VM stays frozen."""
        async with self._capturer.capture(
            self._vm, self._lineage, self._identity.defaults, self._lease, last=True, must_sync=True
        ) as captured:
            return captured.snapshot


class BuildVms:
    def __init__(self, launcher: Launcher, capturer: Capturer) -> None:
        self._launcher = launcher
        self._capturer = capturer
        self._once = SingleFlight()

    def slot_without_vm(self) -> AbstractAsyncContextManager[int]:
        """A slot for the storage provider, for a disk that the host itself writes."""
        return self._launcher.slot_without_vm()

    @asynccontextmanager
    async def vm(self, start: Snapshot, size: Size, lease: Lease, *, online: bool) -> AsyncIterator[BuildVm]:
        """Restores `start` or, if that has no memory, the shared guest with its disks."""
        memory_from = None if start.manifest.memory else await self.shared_guest(start, size, lease)
        identity = Identity(new_id(), new_token(), start.manifest.defaults)
        spec = VmSpec(identity, start, size, EgressPolicy() if online else None, memory_from=memory_from)
        async with self._running(spec, lease) as vm:
            yield vm

    async def shared_guest(self, disks: Snapshot, size: Size, lease: Lease) -> Snapshot | None:
        """The capture of a guest that has booted as far as envd, with no root disk. None if it cannot take those."""

        async def make() -> Snapshot:
            log.info("booting the shared guest for %d vCPU and %d MiB", size.cpu_count, size.memory_mib)
            identity = Identity(new_id(), new_token(), Defaults(user="root"))
            # A VM needs some root disk. This one is never mounted.
            blank = Manifest(
                layer_format=disks.manifest.layer_format,
                size=size,
                disk_mib=0,
                defaults=identity.defaults,
                image=platform.tools,
            )
            with metrics.operation("warm_up"):
                spec = VmSpec(identity, await lease.add(lambda _: blank), size, None, rootless=True)
                async with self._running(spec, lease) as vm:
                    await vm.warm_up()
                    return await vm.capture_memory()

        if not (platform := await self._launcher.boot_platform(disks.manifest.drives)).takes_disks:
            return None
        return await self._once.cached(f"guest {size.model_dump_json()} {platform.model_dump_json()}", make, lease)

    @asynccontextmanager
    async def _running(self, spec: VmSpec, lease: Lease) -> AsyncIterator[BuildVm]:
        vm = await self._launcher.admit_and_start(spec)
        try:
            yield BuildVm(vm, spec, self._capturer, lease)
        finally:
            await self._launcher.stop(vm, "the build has ended")

    async def image_of(self, snapshot: Snapshot, lease: Lease) -> Snapshot:
        """Its root disk, whole. What the guest had not synced is in its memory, so that is restored to sync it."""

        async def make() -> Snapshot:
            if not manifest.memory:
                return await lease.add(lambda _: manifest.as_image())
            async with self.vm(snapshot, manifest.size, lease, online=False) as vm:
                return await vm.capture_disk()

        manifest = snapshot.manifest
        if not (manifest.memory or manifest.changes or manifest.drives):
            return snapshot
        return await self._once.cached(f"disk {snapshot.id}", make, lease, of_image=snapshot)
