"""VMs that belong to no sandbox, in which templates are built and captured."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.state.ids import new_id, new_token
from agentenv_host.vm.capture import Capturer, Lineage
from agentenv_host.vm.envd_client import Identity
from agentenv_host.vm.launcher import Launcher
from agentenv_host.vm.running import RunningVm
from agentenv_host.vm.spec import VmSpec


class BuildVm:
    def __init__(self, vm: RunningVm, identity: Identity, capturer: Capturer, start: Snapshot, lease: Lease) -> None:
        self._vm = vm
        self._identity = identity
        self._capturer = capturer
        self._lineage = Lineage(start.id, start.id if start.manifest.memory else None)
        self._lease = lease

    async def warm_up(self) -> None:
        await self._vm.envd.warm_up(self._identity)

    async def execute(self, command: Command, on_output: Callable[[bytes], None]) -> int:
        """Returns its exit status. Cancelling this leaves it running."""
        return await self._vm.while_alive(self._vm.envd.run(self._identity, command, on_output))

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
        await self._vm.envd.sync()
        async with self._capturer.capture(
            self._vm, self._lineage, self._identity.defaults, self._lease, last=True
        ) as captured:
            return captured.snapshot


class BuildVms:
    def __init__(self, launcher: Launcher, capturer: Capturer) -> None:
        self._launcher = launcher
        self._capturer = capturer

    def slot_without_vm(self) -> AbstractAsyncContextManager[int]:
        """A slot for the storage provider, for a disk that the host itself writes."""
        return self._launcher.slot_without_vm()

    @asynccontextmanager
    async def vm(self, start: Snapshot, size: Size, lease: Lease, *, online: bool) -> AsyncIterator[BuildVm]:
        """Restores `start` or, if that has no memory, boots it."""
        identity = Identity(new_id(), new_token(), start.manifest.defaults)
        egress = EgressPolicy() if online else None
        vm = await self._launcher.admit_and_start(VmSpec(identity, start, size, egress))
        try:
            yield BuildVm(vm, identity, self._capturer, start, lease)
        finally:
            await self._launcher.stop(vm, "the build has ended")

    async def image_of(self, snapshot: Snapshot, lease: Lease) -> Snapshot:
        """Its root disk, whole. What the guest had not synced is in its memory, so that is restored to sync it."""
        manifest, key = snapshot.manifest, f"disk {snapshot.id}"
        if not (manifest.memory or manifest.changes or manifest.drives):
            return snapshot
        if image := await lease.cached(key):
            return image
        if manifest.memory:
            async with self.vm(snapshot, manifest.size, lease, online=False) as vm:
                image = await vm.capture_disk()
        else:
            image = await lease.add(lambda _: manifest.as_image())
        await lease.cache(key, image, of_image=snapshot)
        return image
