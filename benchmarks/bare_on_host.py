"""The floor under our operations: the VMM, spawned by hand, loads a snapshot and greets envd.

Runs on the host, in namespaces of its own, and takes orders through a named pipe. All else is done ahead and not timed:
the disks and the memory image are flat files in RAM, each VM's root and tap exist, and there is no database,
supervisor, block server or API. The VMs share one root disk, to which their guests write nothing that matters.
"""

import asyncio
import fcntl
import json
import os
import socket
import sqlite3
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import uvloop

from agentenv_host.agent.providers import Survey
from agentenv_host.plugin import linux, vmm
from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.state.config import load_config
from agentenv_host.vm.envd_client import EnvdClient, Identity, guest_session
from agentenv_plugins.jailer.jail import VmJail
from agentenv_plugins.netns import namespace, tap
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore

FILES = Path("files").absolute()


class Chroot(VmJail):
    """Only there because a snapshot names its files by fixed paths. Its first VM fills it."""

    def __init__(self, number):
        super().__init__(Path(f"root{number}").absolute(), {}, 0, "", "", None)
        self._namespace, self._child, self._exposed = Path(f"net{number}").absolute(), None, set()
        os.makedirs(self._work)
        linux.mount("work", Path(self._work), "tmpfs")
        self.expose(FILES, "/vm")
        self.expose(Path("/proc"), "/proc")
        tap.build(self._namespace, 0)

    def expose(self, source, target, *, writable=False):
        if target not in self._exposed:
            self._exposed.add(target)
            inside = Path(self._inside(target))
            inside.parent.mkdir(parents=True, exist_ok=True)
            inside.mkdir() if source.is_dir() else inside.touch()
            linux.mount(str(source), inside, flags=linux.MS_BIND)

    @property
    def started(self):
        return self._child is not None

    @property
    def pid(self):
        return self._child.pid

    async def run(self, argv):
        with namespace.entered(self._namespace):
            self._child = subprocess.Popen(["chroot", self._root, *argv], stdin=subprocess.DEVNULL)  # noqa: ASYNC220

    async def connect(self, name):
        delay_s = 0.001
        while not (connection := self._try_connect(name)):
            assert self._child.poll() is None
            await asyncio.sleep(delay_s := min(delay_s * 1.1, 0.05))
        return connection

    def open_socket(self):
        with namespace.entered(self._namespace):
            return socket.socket()

    def cpu_ms(self):
        return time.clock_gettime(~self.pid << 3 | 2) * 1000  # the id of a process's own clock

    def end(self):
        self._child.kill()
        self._child.wait()
        self._child = None
        for path in Path(self._work).iterdir():
            path.unlink()


def flatten(store, layers, fd):
    stack = store.stack([layer.id for layer in layers])
    disk = Disk(stack)
    os.ftruncate(fd, stack.size)
    for extent in stack.native.extents[0 : stack.native.count]:
        os.pwrite(fd, disk.read(extent.offset, extent.length), extent.offset)


def overlay(pages, fd):
    end = 0
    while True:
        try:
            start = os.lseek(pages.fileno(), end, os.SEEK_DATA)
        except OSError:
            return
        end = os.lseek(pages.fileno(), start, os.SEEK_HOLE)
        os.pwrite(fd, os.pread(pages.fileno(), end - start, start), start)


class Bare:
    """Its public methods are the orders."""

    def __init__(self, config, provider):
        self._config, self._provider = config, provider
        self._store = LayerStore(config.agent.home / "layers", Path("maps"))
        self._jails, self._flat, self._memory_fd = [], {}, None
        FILES.mkdir()
        if linux.kernel_version() >= (6, 6):  # before that, a tmpfs refuses QEMU's direct I/O
            linux.mount("files", FILES, "tmpfs")

    async def load(self, sandbox_id):
        """The snapshot that a sandbox was started from, or is paused as."""
        query = "SELECT manifest, vmm_state FROM snapshots WHERE id = (SELECT snapshot_id FROM sandboxes WHERE id = ?)"
        text, self._state = (
            sqlite3.connect(self._config.agent.home / "state.db").execute(query, [sandbox_id]).fetchone()
        )
        self._manifest = manifest = Manifest.model_validate_json(text)
        for path, layers in ((vmm.ROOT_DISK, manifest.disk), (vmm.TOOLS_DISK, manifest.memory.platform.tools)):
            flat = self._flat.get(path, ())
            kept = len(flat) if flat == layers[: len(flat)] else 0
            with (FILES / Path(path).name).open("r+b" if kept else "wb") as file:
                if layers[kept:]:
                    flatten(self._store, layers[kept:], file.fileno())
            self._flat[path] = layers
        self._publish(self._copy_of_memory())

    async def restore(self, count, command=None):
        """That many at once. Gives the time until the last is done, and the VMMs' CPU until they had loaded."""
        await self._make_jails(count)
        async with AsyncExitStack() as vms:
            started = time.perf_counter()
            cpu_ms = await asyncio.gather(*(self._start(vms, jail, command) for jail in self._jails[:count]))
            return {"ms": (time.perf_counter() - started) * 1000, "cpu_ms": sum(cpu_ms)}

    async def fork(self, count):
        """Restores a parent, and times its capture and the restores of its children."""
        await self._make_jails(count + 1)
        memory_fd = self._copy_of_memory()
        async with AsyncExitStack() as vms:
            parent = await vms.enter_async_context(self._loaded(self._jails[0]))
            await self._greet(self._jails[0], "true")
            started = time.perf_counter()
            await parent.freeze()
            capture = await parent.capture(previous_lost=False)
            await parent.thaw()
            with capture.pages:
                overlay(capture.pages, memory_fd)
            self._publish(memory_fd)
            self._state = capture.state
            await asyncio.gather(*(self._start(vms, jail, None) for jail in self._jails[1 : count + 1]))
            return {"ms": (time.perf_counter() - started) * 1000}

    async def _make_jails(self, count):
        while len(self._jails) < count:
            self._jails.append(await asyncio.to_thread(Chroot, len(self._jails)))

    def _copy_of_memory(self):
        flatten(self._store, self._manifest.memory_layers, fd := os.memfd_create("memory", os.MFD_ALLOW_SEALING))
        return fd

    def _publish(self, memory_fd):
        """Sealed, or QEMU would punch the pages that its guest frees out of the image."""
        fcntl.fcntl(memory_fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        link = FILES / Path(vmm.MEMORY_IMAGE).name
        if self._memory_fd:
            os.close(self._memory_fd)
            link.unlink()
        link.symlink_to(f"/proc/{os.getpid()}/fd/{memory_fd}")
        self._memory_fd = memory_fd

    async def _start(self, vms, jail, command):
        await vms.enter_async_context(self._loaded(jail))
        cpu_ms = jail.cpu_ms()
        await self._greet(jail, command)
        return cpu_ms

    @asynccontextmanager
    async def _loaded(self, jail):
        machine = self._manifest.memory.platform.machine(self._manifest.size)
        vm = await self._provider.restore(jail, machine, self._state)
        yield vm
        await vm.disconnect()
        jail.end()

    async def _greet(self, jail, command):
        identity = Identity("bare", "token", self._manifest.defaults)
        async with guest_session(jail.open_socket) as session:
            envd = EnvdClient(session, 10 * self._config.agent.timeout_scale)  # no queue limits how many start at once
            await envd.greet(identity)
            if command:
                shell = Command(("/bin/bash", "-l", "-c", command), identity.defaults.user)
                assert await envd.run(identity, shell, print) == 0


async def serve():
    plugins = PluginManager()
    config = load_config(plugins.settings())
    provider = Survey(config, plugins).vmm.pick()
    await provider.start()
    bare = Bare(config, provider)
    while order := json.loads(Path("orders").read_text()):  # noqa: ASYNC240
        reply = await getattr(bare, order[0])(*order[1:])
        Path("replies").write_text(json.dumps(reply))  # noqa: ASYNC240


uvloop.run(serve())
