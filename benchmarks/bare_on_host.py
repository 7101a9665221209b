"""The floor under a create: spawn the VMM, load the template's snapshot, greet envd.

Runs on the host, in namespaces of its own. All else is done once, ahead: the disks are flat files, the memory
image is in RAM, the tap exists, and there is no database, supervisor, block server or API.
"""

import asyncio
import fcntl
import os
import socket
import sqlite3
import subprocess
import time
from pathlib import Path

import uvloop

from agentenv_host.config import load_config
from agentenv_host.plugin import linux, vmm
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.providers import Survey
from agentenv_host.sandboxes.envd_client import EnvdClient, Identity, guest_session
from agentenv_host.snapshots.manifest import Manifest
from agentenv_host.supervisor.jail import VmJail
from agentenv_plugins.netns import tap
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore

ROOT = Path("root").absolute()


class Chroot(VmJail):
    """Only there because a snapshot names its files by fixed paths. It is furnished at the first restore."""

    def expose(self, source, target, *, writable=False):
        inside = ROOT / target.lstrip("/")
        if not inside.exists():
            inside.parent.mkdir(parents=True, exist_ok=True)
            inside.mkdir() if source.is_dir() else inside.touch()
            linux.mount(str(source), inside, flags=linux.MS_BIND)

    async def run(self, argv):
        self.child = subprocess.Popen(["chroot", ROOT, *argv], stdin=subprocess.DEVNULL)  # noqa: ASYNC220

    async def connect(self, name):
        while not (connection := self._try_connect(name)):
            assert self.child.poll() is None
            await asyncio.sleep(0.001)
        return connection

    def end(self):
        self.child.kill()
        self.child.wait()
        for path in self._work.iterdir():
            path.unlink()


def flatten(store, layers, fd):
    stack = store.stack([layer.id for layer in layers])
    disk = Disk(stack)
    os.ftruncate(fd, stack.size)
    for extent in stack.native.extents[0 : stack.native.count]:
        os.pwrite(fd, disk.read(extent.offset, extent.length), extent.offset)
    os.fsync(fd)


def furnish(jail, store, manifest):
    (ROOT / "vm").mkdir(parents=True)
    (ROOT / "work").mkdir()
    linux.mount("work", ROOT / "work", "tmpfs")
    for path, layers in ((vmm.ROOT_DISK, manifest.disk), (vmm.TOOLS_DISK, manifest.memory.platform.tools)):
        flatten(store, layers, os.open(ROOT / path.lstrip("/"), os.O_CREAT | os.O_RDWR))
    # Sealed, or QEMU would punch the pages that its guest frees out of the image.
    memory = os.memfd_create("memory", os.MFD_ALLOW_SEALING)
    flatten(store, manifest.memory_layers, memory)
    fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
    jail.expose(Path("/proc"), "/proc")
    (ROOT / vmm.MEMORY_IMAGE.lstrip("/")).symlink_to(f"/proc/{os.getpid()}/fd/{memory}")


def template_snapshot(home, identity):
    query = "SELECT manifest, vmm_state FROM snapshots WHERE id IN (SELECT snapshot_id FROM cached_snapshots)"
    rows = [
        (Manifest.model_validate_json(text), state) for text, state in sqlite3.connect(home / "state.db").execute(query)
    ]
    (only,) = [(manifest, state) for manifest, state in rows if manifest.memory.platform.vmm == identity]
    return only


async def serve():
    plugins = PluginManager()
    config = load_config(plugins.settings())
    provider = Survey(config, plugins).vmm.pick()
    await provider.start()
    manifest, state = template_snapshot(config.agent.home, provider.identity())
    jail = Chroot(ROOT, 0, "", None)
    furnish(jail, LayerStore(config.agent.home / "layers", Path("maps")), manifest)
    namespace = Path.cwd() / "0"
    await asyncio.to_thread(tap.build, namespace, 0)
    linux.setns(os.open(namespace, os.O_RDONLY), linux.CLONE_NEWNET)

    while Path("orders").read_text() == "restore\n":  # noqa: ASYNC240
        started = time.perf_counter()
        vm = await provider.restore(jail, manifest.memory.platform.machine(manifest.size), state)
        async with guest_session(socket.socket) as session:
            await EnvdClient(session, config.agent.timeout_scale).greet(Identity("bare", "token", manifest.defaults))
            elapsed_ms = (time.perf_counter() - started) * 1000
        await vm.disconnect()
        jail.end()
        Path("times").write_text(str(elapsed_ms))  # noqa: ASYNC240


uvloop.run(serve())
Path("times").write_text("")
