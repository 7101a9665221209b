"""A VMM that, like Firecracker, captures only the dirty pages, and tells a guest of a new disk size only if asked."""

from agentenv_host.plugin import vmm
from agentenv_host.plugin.errors import HostError
from tests.orchestration.in_memory.blocks import BLOCK_BYTES, PAGES, Image, ImageFile
from tests.orchestration.in_memory.calls import call_of
from tests.orchestration.in_memory.guest import FIRST_KERNEL, ROOT, Guest
from tests.orchestration.in_memory.storage import InMemoryStorage


class InMemoryVm(vmm.Vm):
    def __init__(self, host, process):
        self._host = host
        self._process = process
        host.handles.add(self)

    def _guest(self):
        self._host.require(self in self._host.handles, "a VMM is called after its connection was closed")
        if self._process.has_ended:
            raise HostError("the VMM exited")
        return self._process.guest

    @call_of("vmm")
    def freeze(self):
        self._guest().is_frozen = True

    @call_of("vmm")
    def thaw(self):
        self._guest().is_frozen = False

    async def capture(self, *, previous_lost):
        async with self._host.calls.making("vmm.capture"):
            guest = self._guest()
            self._host.require(guest.is_frozen, "a guest is captured while it runs")
            self._host.require(not guest.balloon_bytes, "a guest is captured with its balloon inflated")
            numbers, guest.dirty = range(PAGES) if previous_lost else guest.dirty, set()
            image = Image.of_values(PAGES, {number: guest.memory[number] for number in numbers})
        self._host.handles.add(pages := ImageFile(image, self._host.handles.discard))
        return vmm.Capture(f"{self._process.version} ".encode() + guest.state(), pages)

    @call_of("vmm")
    def resize_balloon(self, size_bytes):
        self._guest().balloon_bytes = size_bytes

    @call_of("vmm")
    def announce_root_size(self):
        can_announce = InMemoryVmm.changes_disks and (
            InMemoryStorage.allows_truncate or not InMemoryVmm.truncates_disks
        )
        self._host.require(can_announce, "these providers cannot announce a root disk's size")
        self._guest().notice_root_size()

    async def disconnect(self):
        """As with close(2), it is closed even if the call fails."""
        self._host.handles.discard(self)
        async with self._host.calls.making("vmm.disconnect"):
            pass


class InMemoryVmm(vmm.Vmm):
    name = "in-memory"
    starts_ahead = True
    changes_disks = True
    patches_memory = True

    def __init__(self, host, version=None):
        self._host = host
        self._version = version or host.vmm_versions[-1]
        self.processor = host.processor

    def identity(self):
        return vmm.VmmIdentity(self.name, self._version, "any")

    def other_versions(self):
        return {each: InMemoryVmm(self._host, each) for each in self._host.vmm_versions if each != self._version}

    async def keep_versions(self, versions):
        self._host.vmm_versions = [each for each in self._host.vmm_versions if each in (*versions, self._version)]

    async def _run(self, jail):
        await jail.run(["vmm"])
        jail.process.version = self._version

    async def start_ahead(self, jail):
        self._host.require(not jail.started, "a VMM is started twice")
        await self._run(jail)
        async with self._host.calls.making("vmm.start_ahead"):
            pass

    async def load_ahead(self, jail, machine, state):
        await self._load("vmm.load_ahead", jail, machine, state, frozen=True)

    async def load_patched(self, jail, machine, state, patch):
        """Under the name of a restore, so that a test need not know which of the two a resume is."""
        await self._load("vmm.restore", jail, machine, state, frozen=True, patch=patch)

    async def boot(self, jail, machine, kernel_arguments):
        await self._load("vmm.boot", jail, machine, None, frozen=False)
        return InMemoryVm(self._host, jail.process)

    async def restore(self, jail, machine, state):
        await self._load("vmm.restore", jail, machine, state, frozen=False)
        return InMemoryVm(self._host, jail.process)

    async def attach(self, jail, machine):
        async with self._host.calls.making("vmm.attach"):
            self._host.require(jail.process.guest, "the agent attaches to a VMM that has no guest")
            self._host.require(jail.process.version == self._version, "another version's provider attaches to a VMM")
        return InMemoryVm(self._host, jail.process)

    async def _load(self, call, jail, machine, state, *, frozen, patch=None):
        if not jail.started:
            await self._run(jail)
        async with self._host.calls.making(call):
            if (process := jail.process).has_ended:
                raise HostError("the VMM exited")
            self._host.require(not process.guest, "a VMM is given a second guest")
            self._host.require(process.version == self._version, "another version's provider is given a VMM")
            self._open(process, vmm.TOOLS_DISK, writable=False)
            guest = Guest(self._host, machine, self._open_disks(process, machine))
            if state is None:
                (kernel,) = _binds(process, vmm.KERNEL)
                guest.boot(kernel.source.read_text())
            else:
                version, _, state = state.partition(b" ")
                self._host.require(version.decode() == process.version, "a VMM loads another version's snapshot")
                process.memory_image = self._open(process, vmm.MEMORY_IMAGE, writable=False)
                guest.restore(state, _patched(process.memory_image.values(), patch))
            self._host.require(self.changes_disks or not machine.empty, "this VMM can have no empty drives")
            self._host.require(guest.kernel != FIRST_KERNEL or not machine.empty, "this guest can have no empty drives")
            process.guest, guest.is_frozen = guest, frozen

    def _open_disks(self, process, machine):
        disks = {ROOT: self._open(process, vmm.ROOT_DISK, writable=True)}
        for number, read_only in enumerate(machine.drives, 1):
            if (path := vmm.drive_path(number)) in machine.empty:
                self._host.require(not _binds(process, path), f"{path} has a disk, and is said to be empty")
            else:
                disks[number] = self._open(process, path, writable=not read_only)
        return disks

    def _open(self, process, target, *, writable):
        binds = [(bind.source, bind.writable) for bind in _binds(process, target)]
        attached = self._host.devices.get(process.slot, ())
        devices = [each for each in attached if binds == [(each.path, writable)] and each.writable == writable]
        self._host.require(devices, f"the VMM in slot {process.slot} cannot open {target} with {writable=}")
        return devices[0]


def _patched(values, patch):
    values = list(values)
    for count, each in enumerate(patch.ranges if patch else ()):
        values[each.start // BLOCK_BYTES] = int.from_bytes(patch.data[count * BLOCK_BYTES :][:8])
    return values


def _binds(process, target):
    return [bind for bind in process.confinement.binds if bind.target == target]
