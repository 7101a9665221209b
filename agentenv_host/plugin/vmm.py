"""The VMM provider: boots, captures and restores a VM inside a jail that the core has prepared."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from agentenv_host.plugin.cpu import Processor
from agentenv_host.plugin.density import Balloon
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.provider import Provider

# Paths inside every jail. Snapshots store them, so they can never change.
ROOT_DISK = "/vm/root.disk"
TOOLS_DISK = "/vm/tools.disk"
MEMORY_IMAGE = "/vm/memory"  # only at a restore
KERNEL = "/vm/kernel"  # only at a boot
INITRAMFS = "/vm/initramfs"  # only at a boot
WORK = "/work"  # the one folder that the VMM can write; a tmpfs

MAX_STATE_BYTES = 16 << 20
MAX_DRIVES = 8


def drive_path(number: int) -> str:
    """Of an extra drive. They count from 1."""
    return f"/vm/drive{number}.disk"


@dataclass(frozen=True)
class Machine:
    """The virtual hardware. A restore gets the one that was captured."""

    cpu_count: int
    memory_mib: int
    balloon: Balloon | None
    drives: tuple[bool, ...] = ()
    """For each extra drive, whether it is read-only."""
    empty: tuple[str, ...] = ()
    """The paths of drives that have no disk, and so no file. Only a VMM that `changes_disks` is given any."""

    def disks(self) -> list[tuple[str, bool]]:
        """Each one's path and whether it is read-only, in the order in which the guest must find them."""
        extra = [(drive_path(number), read_only) for number, read_only in enumerate(self.drives, 1)]
        return [(ROOT_DISK, False), (TOOLS_DISK, True), *extra]


@dataclass(frozen=True)
class VmmIdentity:
    """Memory is restored only where all three are as they were at its capture."""

    name: str
    version: str
    cpu: str


@dataclass(frozen=True)
class Capture:
    state: bytes
    """Processors and devices, in the VMM's own format."""
    pages: BinaryIO
    """A sparse file the size of the guest's memory, for the caller to close. A hole means unchanged."""
    zeros: Sequence[range] = ()
    """Holes that mean zeros instead, as ranges of whole pages in rising order, in bytes. None is over 1 MiB."""


class Jail(ABC):
    """The private root, user and network namespace of one VMM. Names are of files in WORK."""

    @abstractmethod
    def expose(self, source: Path, target: str, *, writable: bool = False) -> None:
        """Show a host file, folder or device at `target`. Call before `run`."""

    @abstractmethod
    async def run(self, argv: Sequence[str]) -> None:
        """Start the VMM. The core ends it."""

    @property
    @abstractmethod
    def started(self) -> bool:
        """Whether `run` has been called."""

    @property
    @abstractmethod
    def pid(self) -> int: ...

    @abstractmethod
    async def connect(self, name: str) -> socket.socket:
        """Connect to a unix socket of the VMM's, waiting until it listens."""

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Leave a file for the VMM to read. Call before its guest starts."""

    @abstractmethod
    def take(self, name: str) -> BinaryIO:
        """Open and unlink a file that the VMM wrote."""

    def take_bytes(self, name: str) -> bytes:
        """The same, for a file of at most MAX_STATE_BYTES."""
        with self.take(name) as file:
            content = file.read(MAX_STATE_BYTES + 1)
        if len(content) > MAX_STATE_BYTES:
            raise HostError(f"the VMM's {name} is over {MAX_STATE_BYTES} bytes")
        return content

    @abstractmethod
    def discard(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def scratch_file(self) -> BinaryIO:
        """A nameless file in memory, whose holes are exact to the page."""


class Vm(ABC):
    """The agent's connection to a running VMM. Calls come one at a time."""

    @abstractmethod
    async def freeze(self) -> None:
        """Stop the processors. On return the VMM has no disk request under way."""

    @abstractmethod
    async def thaw(self) -> None:
        """Let the processors run. Harmless if they already do."""

    @abstractmethod
    async def capture(self, *, previous_lost: bool) -> Capture:
        """Save a frozen VM, with at least the pages changed since its last capture, restore or boot.

        With `previous_lost`, some earlier capture was not kept, and its pages are needed again.
        """

    async def capture_sparingly(self, *, previous_lost: bool) -> Capture:
        """As `capture`, on a host that has room for no more than a copy of the VM's resident memory."""
        return await self.capture(previous_lost=previous_lost)

    @abstractmethod
    async def resize_balloon(self, size_bytes: int) -> None:
        """Set its target, in whole MiB. The VMM may aim lower, if that many holes would harm it."""

    async def announce_root_size(self) -> None:
        """Tell a restored guest the size of ROOT_DISK, which is another file than it was captured with."""
        raise NotImplementedError

    async def ended_by_guest(self) -> bool | None:
        """Asked once the VMM has ended by itself. With None, a clean exit is put down to the guest."""
        return None

    @abstractmethod
    async def disconnect(self) -> None:
        """Let go of the VMM, which keeps running."""


class Vmm(Provider, ABC):
    opens_memory_for_writing = False
    exits_cleanly_on_a_signal = False
    """Then only `Vm.ended_by_guest` can put a clean exit down to the guest."""
    reports_free_pages = False
    """Whether its balloon has free page reporting. It may be set as late as `start`."""
    changes_disks = False
    """Whether a restore may have other disks than its capture. It needs `Vm.announce_root_size` and empty drives."""
    truncates_disks = False
    """Whether that call truncates the file, to the size that it already has."""
    starts_ahead = False
    """Whether it has `start_ahead` and `load_ahead`."""
    patches_memory = False
    """Whether it has `load_patched`. It may be set as late as `start`."""
    processor: Processor | None = None
    """`cpu.processor()`, if its guests run on KVM. It may be set as late as `start`."""

    @abstractmethod
    def identity(self) -> VmmIdentity: ...

    def guest_processor(self) -> Processor | None:
        """The part of `processor` that its guests rely on, which is less if a CPU template hides some."""
        return self.processor

    def without_cpu_template(self) -> "Vmm":
        """If it has one: the provider, ready for use, that restores what was booted before that was set."""
        return self

    def other_versions(self) -> Mapping[str, "Vmm"]:
        """Providers, ready for use, that restore and attach to what other versions have made. By version."""
        return {}

    async def keep_versions(self, versions: Collection[str]) -> None:
        """No snapshot or VM needs any of `other_versions` but these."""

    async def start_ahead(self, jail: Jail) -> None:
        """Run the VMM before its machine is known, and return once it waits for one.

        The core exposes the rest later, and then calls `boot`, `restore` or `load_ahead` with the same jail.
        """
        raise NotImplementedError

    async def load_ahead(self, jail: Jail, machine: Machine, state: bytes) -> None:
        """As `restore`, but the guest runs no instruction until the core calls `attach` and `Vm.thaw`."""
        raise NotImplementedError

    async def load_patched(self, jail: Jail, machine: Machine, state: bytes, patch: MemoryPatch) -> None:
        """As `load_ahead`, where the snapshot's memory is MEMORY_IMAGE with `patch` written over it.

        That must be done before the load reads or writes any of it. For a capture, the patch is no change.
        """
        raise NotImplementedError

    @abstractmethod
    async def boot(self, jail: Jail, machine: Machine, kernel_arguments: Sequence[str]) -> Vm:
        """Start KERNEL with INITRAMFS, the machine's disks and the guest's network card."""

    @abstractmethod
    async def restore(self, jail: Jail, machine: Machine, state: bytes) -> Vm:
        """Continue from `state`, mapping MEMORY_IMAGE privately. The VM is running on return."""

    @abstractmethod
    async def attach(self, jail: Jail, machine: Machine) -> Vm:
        """Connect to a VMM that an earlier agent started."""
