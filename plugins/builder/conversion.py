"""Makes the layers of disks: empty filesystems, tars applied to them, and room to grow."""

import asyncio
import os
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.callers import scoped
from agentenv_host.plugin.errors import InvalidError, SourceError, host_failure
from agentenv_host.plugin.images import TAR, ImageLayer
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.plugin.storage import Layer, Layers

Chunks = Iterable[bytes]


class Converter:
    def __init__(self, services: BuilderServices, home: Path, disk_bytes: int) -> None:
        self._vms = services.vms
        self._storage = services.storage
        self._filesystem = services.filesystem
        self._home = home
        self._disk_bytes = disk_bytes
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def empty_disk(self, lease: Lease) -> Layers:
        async def make() -> Layer:
            with host_failure("make a filesystem"), tempfile.TemporaryFile(dir=self._home) as image:
                path = Path(f"/proc/{os.getpid()}/fd/{image.fileno()}")
                await asyncio.to_thread(self._filesystem.make_image, path, self._disk_bytes)
                return await self._storage.write_layer(await lease.new_layer_id(), image, ())

        return (
            await self._once(f"{self._filesystem.name} {self._filesystem.version} {self._disk_bytes}", make, lease),
        )

    async def add(self, below: Layers, layer: ImageLayer, chunks: Chunks, lease: Lease, *, shared: bool) -> Layers:
        """`below` with one more of an image's layers. `chunks` are its blob's, and are read only if need be.

        An image can claim any digest. So another team finds the layer only if it is `shared`: any team could pull it.
        """
        blob = layer.blob

        async def once(key: str, make: Callable[[], Awaitable[Layer]]) -> Layer:
            common, own = f"shared {key}", scoped(key)
            if not shared:
                return await lease.known_layer(common) or await self._once(own, make, lease)
            # The default team's keys are also those of all that was pulled before there were teams.
            return (own == key and await lease.known_layer(own)) or await self._once(common, make, lease)

        async def convert() -> Layer:
            return await self._unpack(below, [(None, chunks)], lease, diff_id=layer.diff_id)

        async def import_layer() -> Layer:
            return await self._storage.import_layer(await lease.new_layer_id(), blob)

        if layer.format == TAR:
            # The layer below stands for the whole chain under it.
            return *below, await once(f"tar {below[-1].id} {layer.diff_id}", convert)
        if layer.format != self._storage.layer_format:
            raise InvalidError(f"its layers are {layer.format}, and this host's {self._storage.layer_format}")
        return *below, await once(f"blob {blob.address and blob.address.server} {blob.digest}", import_layer)

    async def folders_from(self, tars: Mapping[str, Chunks], lease: Lease) -> Layers:
        """A disk with each tar in the folder of its name."""
        empty = await self.empty_disk(lease)
        return *empty, await self._unpack(empty, tars.items(), lease)

    async def grown(self, layers: Layers, disk_mib: int, lease: Lease) -> Layers:
        """The guest's filesystem fills the room when it next mounts the disk, or is told of it."""
        if disk_mib << 20 <= await self._storage.disk_bytes(layers):
            return layers
        key = f"grown {layers[-1].id} {disk_mib}"
        return *layers, await self._once(key, lambda: self._unchanged(layers, disk_mib << 20, lease), lease)

    async def _unchanged(self, below: Layers, disk_bytes: int, lease: Lease) -> Layer:
        with host_failure("size a disk"), tempfile.TemporaryFile(dir=self._home) as holes:
            holes.truncate(disk_bytes)
            return await self._storage.write_layer(await lease.new_layer_id(), holes, below)

    async def _once(self, key: str, make: Callable[[], Awaitable[Layer]], lease: Lease) -> Layer:
        async with self._locks.setdefault(key, asyncio.Lock()):
            if not (layer := await lease.known_layer(key)):
                await lease.remember_layer(key, layer := await make())
            return layer

    async def _unpack(
        self, below: Layers, tars: Iterable[tuple[str | None, Chunks]], lease: Lease, *, diff_id: str | None = None
    ) -> Layer:
        """The disk is written as a guest would write it, and its upper layer is sealed only if all went well."""
        storage, algorithm = self._storage, "sha512" if diff_id and diff_id.startswith("sha512:") else "sha256"
        async with self._vms.slot_without_vm() as slot:
            disk = await storage.attach_disk(slot, 0, below)
            for folder, chunks in tars:
                found = await self._filesystem.apply_tar(
                    disk, chunks, limit_bytes=self._disk_bytes, folder=folder, algorithm=algorithm
                )
                if diff_id and found != diff_id:
                    raise SourceError(f"it has the wrong digest: {found} unpacked, not {diff_id[:140]!r}")
            await storage.switch_disk(slot, 0)
            if sealed := await storage.seal_disk(slot, 0):
                await lease.keep([layer.id for layer in sealed])
                return sealed[0]
        return await self._unchanged(below, self._disk_bytes, lease)  # the tars were empty
