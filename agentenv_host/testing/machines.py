"""VMs for the VMM under test, set up as the core sets them up, with the built-in storage and network.

The guest has the real kernel and initramfs. For a quick boot, its init is a shell that takes scripts over TCP.
"""

import asyncio
import os
import stat
import tempfile
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from agentenv_host.agent.providers import Choice
from agentenv_host.plugin import network, vmm
from agentenv_host.plugin.density import Balloon
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.jailer import ManagedJail
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.memory_patch import MemoryPatch, mappings_of
from agentenv_host.plugin.storage import BlockStorage, Layers
from agentenv_host.plugin.supervisor import Limits
from agentenv_host.testing.hosts import TIMEOUT_SCALE, jailer_of, running
from agentenv_host.vm.provisioner import KERNEL_ARGUMENTS

MACHINE = vmm.Machine(1, 160, Balloon(free_page_reporting=False, deflate_on_oom=True), drives=(True, False))
_LIMITS = Limits(2, 1 << 30, 256, 1 << 30, 100_000)
_DISK_BYTES = _CHUNK_BYTES = 1 << 20
_SHELL_PORT = 23
_CONNECT_S = 0.5
_INIT = f"""#!/bin/busybox sh
set -e
/bin/busybox mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
for module in /modules/*.ko; do insmod "$module"; done
ip address add {network.GUEST_ADDRESS}/{network.PREFIX_LENGTH} dev eth0
ip link set eth0 up
exec nc -ll -p {_SHELL_PORT} -e /bin/busybox sh
""".encode()


@dataclass(frozen=True)
class Saved:
    state: bytes
    memory: Layers


@dataclass(frozen=True)
class Memory:
    """Where all of a guest's memory can be read."""

    file: Path
    offset: int

    def differences_from(self, other: "Memory") -> set[int]:
        """The guest addresses of the pieces of 16 bytes that differ. This blocks."""
        found = set()
        with self.file.open("rb", buffering=0) as ours, other.file.open("rb", buffering=0) as theirs:
            for at in range(0, MACHINE.memory_mib << 20, _CHUNK_BYTES):
                one = os.pread(ours.fileno(), _CHUNK_BYTES, self.offset + at)
                two = os.pread(theirs.fileno(), _CHUNK_BYTES, other.offset + at)
                assert len(one) == len(two) == _CHUNK_BYTES
                if one != two:
                    found |= {at + n for n in range(0, _CHUNK_BYTES, 16) if one[n : n + 16] != two[n : n + 16]}
        return found


@dataclass
class Guest:
    slot: int
    jail: ManagedJail
    disks: list[Path]
    """On the host, in the machine's order. Each begins with its path in the jail and a line break."""
    memory: Layers
    """What its next capture is a change to."""
    vm: vmm.Vm


class Machines:
    def __init__(
        self,
        host: Host,
        guest_folder: Path,
        storage: BlockStorage,
        networking: network.Networking,
        undo: AsyncExitStack,
    ) -> None:
        self._host = host
        self._guest_folder = guest_folder
        self._storage = storage
        self._networking = networking
        self._undo = undo
        self._slots = iter(range(1 << 10))

    async def start(
        self, provider: vmm.Vmm, saved: Saved | None = None, *, ahead: bool = False, base: Layers = ()
    ) -> Guest:
        """Boot or restore. Every VM has fresh disks. With `ahead`, as the pool does it, and a restore stays frozen.

        With `base`, the lowest of its layers, it maps only those and has the rest as a patch. It stays frozen too.
        """
        slot = next(self._slots)
        jail = await self._new_jail(slot)
        if ahead:
            await provider.start_ahead(jail)
        disks = [await self._add_disk(slot, drive, jail) for drive in range(len(MACHINE.disks()))]
        if saved:
            writable, mapped = provider.opens_memory_for_writing, base or saved.memory
            image = await self._storage.attach_memory(slot, mapped[-1].id, mapped, write_open=writable)
            jail.expose(image, vmm.MEMORY_IMAGE, writable=writable)
            await jail.apply_changes(_LIMITS)
            if base:
                await provider.load_patched(jail, MACHINE, saved.state, await self._patch(saved.memory[len(base) :]))
            elif ahead:
                await provider.load_ahead(jail, MACHINE, saved.state)
            is_loaded = ahead or base
            vm = await (provider.attach(jail, MACHINE) if is_loaded else provider.restore(jail, MACHINE, saved.state))
        else:
            jail.expose(self._guest_folder / "kernel", vmm.KERNEL)
            jail.expose(await asyncio.to_thread(self._write_initramfs), vmm.INITRAMFS)
            await jail.apply_changes(_LIMITS)
            vm = await provider.boot(jail, MACHINE, [*KERNEL_ARGUMENTS, "conformance=yes"])
        guest = Guest(slot, jail, disks, saved.memory if saved else (), vm)
        self._undo.push_async_callback(_disconnect, guest)
        return guest

    async def keep(self, guest: Guest, capture: vmm.Capture) -> Saved:
        with capture.pages:
            layer = await self._storage.write_memory(str(uuid.uuid4()), capture.pages, capture.zeros, guest.memory)
        guest.memory = (*guest.memory, layer)
        return Saved(capture.state, guest.memory)

    def memory_of(self, guest: Guest) -> Memory:
        """Of one that was restored."""
        offset, _, address = mappings_of(guest.jail.pid, vmm.MEMORY_IMAGE)[0]
        return Memory(Path(f"/proc/{guest.jail.pid}/mem"), address - offset)

    async def memory_in(self, saved: Saved) -> Memory:
        self._undo.push_async_callback(self._storage.release, slot := next(self._slots))
        return Memory(await self._storage.attach_file(slot, saved.memory), 0)

    async def _patch(self, layers: Layers) -> MemoryPatch:
        patch = await self._storage.read_patch(layers, MACHINE.memory_mib << 20)
        assert patch
        return patch

    async def run(self, guest: Guest, script: str) -> str:
        """Waits for as long as the guest does not answer."""
        loop = asyncio.get_running_loop()
        while True:
            with self._networking.open_socket(guest.slot) as connection:
                connection.setblocking(False)
                try:
                    async with asyncio.timeout(_CONNECT_S * TIMEOUT_SCALE):
                        await loop.sock_connect(connection, (network.GUEST_ADDRESS, _SHELL_PORT))
                except OSError:
                    await asyncio.sleep(0.05)
                    continue
                await loop.sock_sendall(connection, f"exec 2>&1; {script}; exit\n".encode())
                output = b""
                while chunk := await loop.sock_recv(connection, 1 << 16):
                    output += chunk
                return output.decode()

    async def console(self, guest: Guest) -> str:
        return await self._host.supervisor.last_output(self._unit(guest.slot))

    def _unit(self, slot: int) -> str:
        return f"agentenv-vm-conformance-{self._host.tag}-{slot}"

    async def _new_jail(self, slot: int) -> ManagedJail:
        host, unit = self._host, self._unit(slot)
        jailer = await self._undo.enter_async_context(running(jailer_of(host)))
        uid, jail = jailer.uid_of(slot), jailer.jail_of(slot, unit, unit)
        self._undo.push_async_callback(self._storage.release, slot)
        self._undo.push_async_callback(self._networking.release, slot)
        self._undo.push_async_callback(jail.remove)
        self._undo.push_async_callback(host.supervisor.end, unit)
        jail.create(await self._networking.attach(slot, uid), _LIMITS)
        return jail

    async def _add_disk(self, slot: int, drive: int, jail: ManagedJail) -> Path:
        path, read_only = MACHINE.disks()[drive]
        with tempfile.TemporaryFile(dir=self._host.runtime) as image:
            image.write(f"{path}\n".encode())
            image.truncate(_DISK_BYTES)
            layers = (await self._storage.write_layer(str(uuid.uuid4()), image, ()),)
        if read_only:
            disk = await self._storage.attach_read_only(slot, layers)
        else:
            disk = await self._storage.attach_disk(slot, drive, layers)
        jail.expose(disk, path, writable=not read_only)
        return disk

    def _write_initramfs(self) -> Path:
        """The kernel unpacks one archive after another, so a second one replaces init."""
        name = b"init\0"
        fields = (1, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(_INIT), 0, 0, 0, 0, len(name), 0)
        header = b"070701" + b"".join(b"%08x" % field for field in fields) + name
        parts = (self._guest_folder / "initramfs").read_bytes(), header, _INIT
        (path := self._host.home / "initramfs").write_bytes(b"".join(part + bytes(-len(part) % 4) for part in parts))
        path.chmod(0o444)
        return path


@asynccontextmanager
async def machines_on(host: Host, guest_folder: Path) -> AsyncIterator[Machines]:
    plugins = PluginManager()
    storage = Choice("storage", "fuse", plugins.storage(host), before_setup=False).pick()
    networking = Choice("network", "netns", plugins.network(host), before_setup=False).pick()
    async with running(storage), running(networking), AsyncExitStack() as undo:
        yield Machines(host, guest_folder, storage, networking, undo)


async def _disconnect(guest: Guest) -> None:
    await guest.vm.disconnect()
