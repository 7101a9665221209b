"""A VMM whose guest is a few pages of memory and a disk. Like Firecracker, it captures only the dirty pages."""

from agentenv_host.plugin import vmm
from agentenv_host.plugin.errors import HostError
from tests.orchestration.in_memory.blocks import Image, ImageFile
from tests.orchestration.in_memory.calls import call_of

PAGES = 4
BOOTED_MEMORY = (0,) * PAGES


class Guest:
    def __init__(self, disk, memory, *, dirty):
        self.disk = disk
        self.memory = list(memory)
        self.dirty = set(dirty)
        self.is_frozen = True
        self.balloon_bytes = 0
        self.identity = None
        self.is_busy = False

    def write(self, number, value):
        """To that page of its memory, and to that block of its disk."""
        assert not self.is_frozen
        self.memory[number] = value
        self.dirty.add(number)
        self.disk.write(Image.of_values(PAGES, {number: value}))


def _state_of(memory):
    return repr(tuple(memory)).encode()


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
        return vmm.Capture(_state_of(guest.memory), pages)

    @call_of("vmm")
    def resize_balloon(self, size_bytes):
        self._guest().balloon_bytes = size_bytes

    async def disconnect(self):
        """As with close(2), it is closed even if the call fails."""
        self._host.handles.discard(self)
        async with self._host.calls.making("vmm.disconnect"):
            pass


class InMemoryVmm(vmm.Vmm):
    name = "in-memory"
    starts_ahead = True

    def __init__(self, host):
        self._host = host

    def identity(self):
        return vmm.VmmIdentity(self.name, "1", "any")

    async def start_ahead(self, jail):
        self._host.require(not jail.started, "a VMM is started twice")
        await jail.run(["vmm"])
        async with self._host.calls.making("vmm.start_ahead"):
            pass

    async def load_ahead(self, jail, machine, state):
        await self._load("vmm.load_ahead", jail, state, frozen=True)

    async def boot(self, jail, machine, kernel_arguments):
        await self._load("vmm.boot", jail, None, frozen=False)
        return InMemoryVm(self._host, jail.process)

    async def restore(self, jail, machine, state):
        await self._load("vmm.restore", jail, state, frozen=False)
        return InMemoryVm(self._host, jail.process)

    async def attach(self, jail, machine):
        async with self._host.calls.making("vmm.attach"):
            self._host.require(jail.process.guest, "the agent attaches to a VMM that has no guest")
        return InMemoryVm(self._host, jail.process)

    async def _load(self, call, jail, state, *, frozen):
        if not jail.started:
            await jail.run(["vmm"])
        async with self._host.calls.making(call):
            if (process := jail.process).has_ended:
                raise HostError("the VMM exited")
            self._host.require(not process.guest, "a VMM is given a second guest")
            self._open(process, vmm.TOOLS_DISK)
            disk = self._open(process, vmm.ROOT_DISK)
            if state is None:
                process.guest = Guest(disk, BOOTED_MEMORY, dirty=range(PAGES))
            else:
                memory = self._open(process, vmm.MEMORY_IMAGE).read().values()
                self._host.require(state == _state_of(memory), f"the memory {memory} is not the one captured, {state}")
                process.guest = Guest(disk, memory, dirty=())
            process.guest.is_frozen = frozen

    def _open(self, process, target):
        sources = [bind.source for bind in process.confinement.binds if bind.target == target]
        devices = [device for device in self._host.devices.get(process.slot, ()) if [device.path] == sources]
        self._host.require(devices, f"the VMM in slot {process.slot} cannot open {target}")
        return devices[0]
