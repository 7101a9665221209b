"""A VMM's private root. It is the same folder whichever supervisor then starts the process in it."""

import asyncio
import itertools
import os
import shutil
import socket
import stat
import struct
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.jailer import Jailer, ManagedJail
from agentenv_host.plugin.supervisor import Bind, Confinement, Limits, Program, Supervisor
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.plugin.vmm import WORK
from agentenv_plugins.jailer.late_binds import add_binds
from agentenv_plugins.jailer.uids import claim_uid_range

_Contents = dict[str, tuple[int, int]]
"""The type, and for a device the number, of what has been made at each path in a root."""
_FOLDER, _FILE = (stat.S_IFDIR, 0), (stat.S_IFREG, 0)
_FEW_SOCKETS = 4


class _Node(NamedTuple):
    source: Path
    inode: int
    """Tells a device from an earlier one of the same name."""
    is_own_disk: bool


class VmJail(ManagedJail):
    """The VMM owns WORK and may have been taken over by its guest, so no link in there is followed.

    The rest of the root is not the VMM's to change, so all but its disks can stay for the slot's next jail.
    """

    _network_namespace: Path
    _limits: Limits

    def __init__(
        self, root: Path, contents: _Contents, uid: int, unit: str, vm_id: str, supervisor: Supervisor
    ) -> None:
        self._root = root
        self._contents = contents
        self._work = f"{root}{WORK}"
        self._uid = uid
        self._unit = unit
        self._vm_id = vm_id
        self._supervisor = supervisor
        self._binds: list[Bind] = []
        self._nodes: dict[str, _Node] = {}

    def create(self, network_namespace: Path, limits: Limits) -> None:
        self._limits = limits
        self._network_namespace = network_namespace
        if not self._contents:
            self._root.parent.mkdir(exist_ok=True)
        self._make_folder(WORK)
        os.chown(self._work, self._uid, self._uid)
        self._binds.append(Bind(Path(self._work), WORK, writable=True))

    async def wipe(self) -> None:
        for target, (kind, _) in list(self._contents.items()):
            if kind == stat.S_IFBLK or target == WORK:
                del self._contents[target]
            if kind == stat.S_IFBLK:
                os.unlink(self._inside(target))
        with os.scandir(self._work) as listing:
            entries = list(itertools.islice(listing, _FEW_SOCKETS))
        if len(entries) < _FEW_SOCKETS and all(
            stat.S_ISSOCK(each.stat(follow_symlinks=False).st_mode) for each in entries
        ):
            for entry in entries:
                os.unlink(entry)
            os.rmdir(self._work)
        else:  # it may be slow to free
            await asyncio.to_thread(shutil.rmtree, self._work)

    async def remove(self) -> None:
        self._contents.clear()
        if self._root.exists():
            await asyncio.to_thread(shutil.rmtree, self._root)

    def expose(self, source: Path, target: str, *, writable: bool = False) -> None:
        self._expose(Bind(source, target, writable), os.stat(source))

    async def expose_all(self, files: Sequence[Bind], *, only_block_devices: bool = False) -> None:
        def look() -> list[os.stat_result | None]:
            return [None if file.is_file else file.source.stat() for file in files]

        # `stat` of a FUSE file waits for its server.
        is_quick = all(file.is_file or str(file.source).startswith("/dev/") for file in files)
        for file, status in zip(files, look() if is_quick else await in_own_thread(look), strict=True):
            if (status and stat.S_ISBLK(status.st_mode)) or not only_block_devices:
                self._expose(file, status)

    def _expose(self, bind: Bind, status: os.stat_result | None) -> None:
        kind = stat.S_IFMT(status.st_mode) if status else stat.S_IFREG
        if status and kind in (stat.S_IFBLK, stat.S_IFCHR):
            self._expose_device(bind, kind, status)
            return
        if kind == stat.S_IFDIR:
            self._make_folder(bind.target)
        elif self._contents.get(bind.target) != _FILE:
            self._make_folder(os.path.dirname(bind.target))
            if self._contents.pop(bind.target, None):
                os.unlink(self._inside(bind.target))
            os.close(os.open(self._inside(bind.target), os.O_CREAT | os.O_RDONLY, 0o444))
            self._contents[bind.target] = _FILE
        self._binds.append(bind)

    def _expose_device(self, bind: Bind, kind: int, status: os.stat_result) -> None:
        """As a node of the jail's own, so that the host's keeps its owner and mode. The VMM's group may use it."""
        self._nodes[bind.target] = _Node(bind.source, status.st_ino, bind.writable and kind == stat.S_IFBLK)
        if self._contents.get(bind.target) == (kind, status.st_rdev):
            return
        self._make_folder(os.path.dirname(bind.target))
        with host_failure(f"make {(inside := self._inside(bind.target))}"):
            with suppress(FileNotFoundError):
                os.unlink(inside)
            os.mknod(inside, kind, status.st_rdev)
            os.chown(inside, 0, self._uid)
            os.chmod(inside, 0o660 if bind.writable else 0o440)
        self._contents[bind.target] = kind, status.st_rdev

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
        delay_s = 0.001
        while not (connection := self._try_connect(name)):
            if self.process.has_ended:
                raise HostError("the VMM exited")
            await asyncio.sleep(delay_s)
            delay_s = min(delay_s * 1.1, 0.05)
        return connection

    def _try_connect(self, name: str) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if connection.connect_ex(f"{self._work}/{name}") == 0:
            _, uid, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid == self._uid:
                return connection
        connection.close()
        return None

    def put(self, name: str, content: bytes) -> None:
        with open(f"{self._work}/{name}", "xb") as file:
            os.fchown(file.fileno(), self._uid, self._uid)
            file.write(content)

    def take(self, name: str) -> BinaryIO:
        fd = os.open(f"{self._work}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        self.discard(name)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise HostError(f"the VMM's {name} is not a regular file")
        return open(fd, "rb")

    def discard(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._work}/{name}")

    def scratch_file(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self._root)

    def _inside(self, path: str) -> str:
        return f"{self._root}{path}"

    def _make_folder(self, path: str) -> None:
        if self._contents.get(path) != _FOLDER:
            if path != "/":
                self._make_folder(os.path.dirname(path))
            os.makedirs(self._inside(path), exist_ok=True)
            os.chmod(self._inside(path), 0o755)  # whatever the umask
            self._contents[path] = _FOLDER


class PrivateRoots(Jailer):
    name = "chroot"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._roots = host.runtime / "jails"
        self._contents = defaultdict[int, _Contents](dict)

    async def start(self) -> None:
        self._first_uid = claim_uid_range(self._host.runtime)

    def uid_of(self, slot: int) -> int:
        return self._first_uid + slot

    def jail_of(self, slot: int, unit: str, vm_id: str) -> VmJail:
        root, contents = self._roots / str(slot), self._contents[slot]
        return VmJail(root, contents, self.uid_of(slot), unit, vm_id, self._host.supervisor)
