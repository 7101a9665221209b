"""A VMM's private root. It is the same folder whichever supervisor then starts the process in it."""

import asyncio
import os
import shutil
import socket
import stat
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.jailer import Jailer, ManagedJail
from agentenv_host.plugin.supervisor import Bind, Confinement, Limits, Program, Supervisor
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.plugin.vmm import WORK
from agentenv_plugins.jailer.late_binds import add_binds
from agentenv_plugins.jailer.uids import claim_uid_range


@dataclass(frozen=True)
class _Node:
    source: Path
    inode: int
    """Tells a device from an earlier one of the same name."""
    is_own_disk: bool


class VmJail(ManagedJail):
    """The VMM owns WORK and may have been taken over by its guest, so no link in there is followed."""

    _network_namespace: Path
    _limits: Limits

    def __init__(self, root: Path, uid: int, unit: str, vm_id: str, supervisor: Supervisor) -> None:
        self._root = root
        self._work = self._inside(WORK)
        self._uid = uid
        self._unit = unit
        self._vm_id = vm_id
        self._supervisor = supervisor
        self._binds: list[Bind] = []
        self._nodes: dict[str, _Node] = {}

    def create(self, network_namespace: Path, limits: Limits) -> None:
        self._limits = limits
        self._network_namespace = network_namespace
        self._root.parent.mkdir(exist_ok=True)
        self._make_folders(self._work)
        os.chown(self._work, self._uid, self._uid)
        self._binds.append(Bind(self._work, WORK, writable=True))

    async def remove(self) -> None:
        if self._root.exists():
            await asyncio.to_thread(shutil.rmtree, self._root)

    def expose(self, source: Path, target: str, *, writable: bool = False) -> None:
        self._expose(source, target, writable, source.stat())

    async def expose_all(self, files: Sequence[Bind], *, only_block_devices: bool = False) -> None:
        """`stat` of a FUSE file waits for its server, so a thread calls that."""
        statuses = await in_own_thread(lambda: [file.source.stat() for file in files])
        for file, status in zip(files, statuses, strict=True):
            if stat.S_ISBLK(status.st_mode) or not only_block_devices:
                self._expose(file.source, file.target, file.writable, status)

    def _expose(self, source: Path, target: str, writable: bool, status: os.stat_result) -> None:
        inside = self._inside(target)
        self._make_folders(inside.parent)
        if stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode):
            # A node of the VMM's own, so that the host's keeps its owner and mode.
            node = _Node(source, status.st_ino, writable and stat.S_ISBLK(status.st_mode))
            if self._nodes.get(target) == node:
                return
            with host_failure(f"make {inside}"):
                inside.unlink(missing_ok=True)
                os.mknod(inside, stat.S_IFMT(status.st_mode) | (0o600 if writable else 0o400), status.st_rdev)
            os.chown(inside, self._uid, self._uid)
            self._nodes[target] = node
            return
        if stat.S_ISDIR(status.st_mode):
            inside.mkdir()
        else:
            inside.touch()
        self._binds.append(Bind(source, target, writable))

    async def run(self, argv: Sequence[str]) -> None:
        jail = self._confinement()
        program = Program(self._unit, "agentenv sandbox", argv, confinement=jail, sandbox_id=self._vm_id)
        self.process = await self._supervisor.run(program)
        self._as_started = len(self._binds), dict(self._nodes), self._limits

    async def apply_changes(self, limits: Limits) -> None:
        self._limits = limits
        if not self.started:
            return
        bound, *granted = self._as_started
        if granted != [self._nodes, limits]:
            await self._supervisor.amend(self._unit, self._confinement())
        await in_own_thread(lambda: add_binds(self.pid, self._root, self._binds[bound:]))

    def _confinement(self) -> Confinement:
        devices = [node.source for node in self._nodes.values()]
        disks = [node.source for node in self._nodes.values() if node.is_own_disk]
        return Confinement(self._root, self._uid, self._network_namespace, self._binds, devices, disks, self._limits)

    @property
    def started(self) -> bool:
        return hasattr(self, "process")

    @property
    def pid(self) -> int:
        return self.process.pid

    async def connect(self, name: str) -> socket.socket:
        # A file appears at bind, and nothing at all announces the listen that follows. So ask, often.
        ended = asyncio.ensure_future(self.process.wait())
        try:
            delay_s = 0.001
            while not (connection := self._try_connect(name)):
                if ended.done():
                    raise HostError("the VMM exited")
                await asyncio.sleep(delay_s)
                delay_s = min(delay_s * 1.1, 0.05)
            return connection
        finally:
            ended.cancel()

    def _try_connect(self, name: str) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if connection.connect_ex(str(self._work / name)) == 0:
            _, uid, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid == self._uid:
                return connection
        connection.close()
        return None

    def put(self, name: str, content: bytes) -> None:
        with (self._work / name).open("xb") as file:
            os.fchown(file.fileno(), self._uid, self._uid)
            file.write(content)

    def take(self, name: str) -> BinaryIO:
        fd = os.open(self._work / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        self.discard(name)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise HostError(f"the VMM's {name} is not a regular file")
        return open(fd, "rb")

    def discard(self, name: str) -> None:
        (self._work / name).unlink(missing_ok=True)

    def scratch_file(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self._root)

    def _inside(self, path: str) -> Path:
        return self._root / path.lstrip("/")

    def _make_folders(self, folder: Path) -> None:
        if not folder.exists():
            self._make_folders(folder.parent)
            folder.mkdir()
            folder.chmod(0o755)  # whatever the umask


class PrivateRoots(Jailer):
    name = "chroot"

    def __init__(self, host: Host) -> None:
        self._host = host

    async def start(self) -> None:
        self._first_uid = claim_uid_range(self._host.runtime)

    def uid_of(self, slot: int) -> int:
        return self._first_uid + slot

    def jail_of(self, slot: int, unit: str, vm_id: str) -> VmJail:
        return VmJail(self._host.runtime / "jails" / str(slot), self.uid_of(slot), unit, vm_id, self._host.supervisor)
