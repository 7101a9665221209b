"""Makes the layers of disks: empty filesystems, tars applied to them, and room to grow."""

import asyncio
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from agentenv_host.plugin.errors import HostError, InvalidError, SourceError, host_failure
from agentenv_host.plugin.images import TAR, ImageLayer
from agentenv_host.plugin.storage import BlockStorage, Layer, Layers
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.snapshots.catalog import Hold
from agentenv_host.templates import ext4

VERSION = 1
"""Raise it when the same tars would give another tree."""

Chunks = Iterable[bytes]


class Converter:
    def __init__(self, launcher: Launcher, storage: BlockStorage, home: Path, disk_bytes: int) -> None:
        self._launcher = launcher
        self._storage = storage
        self._home = home
        self._disk_bytes = disk_bytes
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def empty_disk(self, hold: Hold) -> Layers:
        async def make() -> Layer:
            with host_failure("make a filesystem"), tempfile.TemporaryFile(dir=self._home) as image:
                path = Path(f"/proc/{os.getpid()}/fd/{image.fileno()}")
                await asyncio.to_thread(ext4.format_image, path, self._disk_bytes)
                return await self._storage.write_layer(await hold.new_layer_id(), image, ())

        return (await self._once(f"ext4 {VERSION} {self._disk_bytes}", make, hold),)

    async def add(self, below: Layers, layer: ImageLayer, chunks: Chunks, hold: Hold) -> Layers:
        """`below` with one more of an image's layers. `chunks` are its blob's, and are read only if need be."""
        blob = layer.blob

        async def convert() -> Layer:
            return await self._unpack(below, [(None, chunks)], hold, diff_id=layer.diff_id)

        async def take_in() -> Layer:
            return await self._storage.import_layer(await hold.new_layer_id(), blob)

        if layer.format == TAR:
            # The layer below stands for the whole chain under it.
            return *below, await self._once(f"tar {below[-1].id} {layer.diff_id}", convert, hold)
        if layer.format != self._storage.layer_format:
            raise InvalidError(f"its layers are {layer.format}, and this host's {self._storage.layer_format}")
        return *below, await self._once(f"blob {blob.address and blob.address.server} {blob.digest}", take_in, hold)

    async def folders_from(self, tars: Mapping[str, Chunks], hold: Hold) -> Layers:
        """A disk with each tar in the folder of its name."""
        empty = await self.empty_disk(hold)
        return *empty, await self._unpack(empty, tars.items(), hold)

    async def grown(self, layers: Layers, disk_mib: int, hold: Hold) -> Layers:
        """The guest's filesystem fills the room when it next boots."""
        if disk_mib << 20 <= await self._storage.disk_bytes(layers):
            return layers
        return *layers, await self._unchanged(layers, disk_mib << 20, hold)

    async def _unchanged(self, below: Layers, disk_bytes: int, hold: Hold) -> Layer:
        with host_failure("size a disk"), tempfile.TemporaryFile(dir=self._home) as holes:
            holes.truncate(disk_bytes)
            return await self._storage.write_layer(await hold.new_layer_id(), holes, below)

    async def _once(self, key: str, make: Callable[[], Awaitable[Layer]], hold: Hold) -> Layer:
        async with self._locks.setdefault(key, asyncio.Lock()):
            if not (layer := await hold.known_layer(key)):
                await hold.remember_layer(key, layer := await make())
            return layer

    async def _unpack(
        self, below: Layers, tars: Iterable[tuple[str | None, Chunks]], hold: Hold, *, diff_id: str | None = None
    ) -> Layer:
        """The disk is written as a guest would write it, and its upper layer is sealed only if all went well."""
        storage = self._storage
        async with self._launcher.slot_without_vm() as slot:
            disk = await storage.attach_disk(slot.number, 0, below)
            for folder, chunks in tars:
                options = [f"--limit={self._disk_bytes}", *([f"--folder={folder}"] if folder else [])]
                options += ["--algorithm=sha512"] if diff_id and diff_id.startswith("sha512:") else []
                if (found := await _run_unpacker(disk, options, chunks)) != diff_id and diff_id:
                    raise SourceError(f"it has the wrong digest: {found} unpacked, not {diff_id[:140]!r}")
            await storage.switch_disk(slot.number, 0)
            if sealed := await storage.seal_disk(slot.number, 0):
                await hold.keep(sealed)
                return sealed[0]
        return await self._unchanged(below, self._disk_bytes, hold)  # the tars were empty


async def _run_unpacker(disk: Path, options: list[str], chunks: Chunks) -> str:
    def feed() -> None:
        with suppress(BrokenPipeError), pipe:  # the unpacker says why it stopped reading
            for chunk in chunks:
                pipe.write(chunk)

    with host_failure("unpack a tar"):
        reading, writing = os.pipe()
        pipe = open(writing, "wb")  # noqa: ASYNC230, SIM115
        with open(reading, "rb") as stdin:  # noqa: ASYNC230
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.unpacker", str(disk), *options),
                stdin=stdin,
                stdout=asyncio.subprocess.PIPE,
            )
        try:
            await in_own_thread(feed)
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
    if process.returncode:
        raise HostError(f"the unpacker died with status {process.returncode}", hint="see the agent's log")
    answer = json.loads(output)
    if "error" in answer:
        raise (InvalidError if answer["invalid"] else HostError)(answer["error"], hint=answer["hint"])
    return str(answer["digest"])
