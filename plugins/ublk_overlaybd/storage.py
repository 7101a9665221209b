"""The two block storage providers. They share layers and a server, and differ in how a disk is presented."""

import asyncio
import base64
import errno
import logging
import os
import re
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import Field

from agentenv_host.plugin import linux
from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.provider import Check, Demand
from agentenv_host.plugin.storage import Attachment, BlockStorage, DiskFault, Layer, Layers
from agentenv_host.plugin.supervisor import Bind
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.ublk_overlaybd import layer_blobs, limits
from agentenv_plugins.ublk_overlaybd.client import BlockServer
from agentenv_plugins.ublk_overlaybd.faults import Fault
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from agentenv_plugins.ublk_overlaybd.protocol import SECOND_RELEASE, UBLK_CONTROL, Kind, Places
from agentenv_plugins.ublk_overlaybd.ublk_driver import how_to_get
from agentenv_plugins.ublk_overlaybd.working_sets import WorkingSets

ResultT = TypeVar("ResultT")

log = logging.getLogger(__name__)

_FAULTS = {
    Fault.READ: DiskFault("the host failed to read from its layers, or to fetch one", fatal=False),
    Fault.WRITE: DiskFault("the host failed to write to its disk, most likely for lack of space", fatal=False),
    Fault.DAMAGED: DiskFault("a layer of its disk or memory is damaged on the host", fatal=False),
    Fault.LOST: DiskFault("the block server died, and the next could not take over its disks", fatal=True),
}
_CRASHING_KERNELS = re.compile(r"6\.18\.[45](?!\d)|6\.17\.0-101[5-8]-(aws|azure)")
_UBUNTUS_6_17 = re.compile(r"6\.17\.0-\d+-[a-z]")
"""Some builds have the backport that causes the crash, and their names do not say which."""


class OverlaybdSettings(Settings):
    table = "overlaybd"
    reserve_mib: int = Field(default=256, ge=0)
    """Free space that captures and compaction leave for the disks of running guests."""
    write_traces: bool = False
    """Whether to record in a lazy layer's registry which chunks were read, for every node to fetch ahead."""


class FuseStorage(BlockStorage):
    name = "fuse"
    layer_format = "overlaybd"
    uses_ublk = False
    _has_new_server = False

    def __init__(self, host: Host) -> None:
        self._places = Places.of(host.home, host.runtime)
        self._server = BlockServer(host)
        self._working_sets = WorkingSets()
        self._reserve_bytes = host.settings(OverlaybdSettings).reserve_mib << 20
        self._writes_traces = host.settings(OverlaybdSettings).write_traces

    def checks(self) -> Sequence[Check]:
        return [
            Check("FUSE (/dev/fuse)", Path("/dev/fuse").exists(), "modprobe fuse"),
            Check(
                "Linux 6.9, for sandboxes to survive a restart of the block server",
                linux.kernel_version() >= (6, 9),
                "upgrade the kernel",
                optional=True,
            ),
        ]

    def checks_for(self, demand: Demand) -> Sequence[Check]:
        return limits.server_checks(demand)

    async def start(self) -> None:
        self._store = LayerStore(self._places.layers, self._places.live_maps, self._reserve_bytes)
        if self._writes_traces:
            self._places.write_traces.touch()
        else:
            self._places.write_traces.unlink(missing_ok=True)
        await self.faults()  # starts the server now, rather than under the first create
        self._has_new_server = self._places.socket.with_name(SECOND_RELEASE).exists()
        self.allows_truncate = self.uses_ublk or self._has_new_server

    async def stop(self) -> None:
        await self._server.stop_if_unused()

    async def attach_disk(self, slot: int, drive: int, layers: Layers) -> Path:
        return await self._attach(slot, Attachment("", layers, drive=drive, writable=True))

    async def attach_read_only(self, slot: int, layers: Layers) -> Path:
        return await self._attach(slot, Attachment("", layers))

    async def attach_file(self, slot: int, layers: Layers) -> Path:
        """As a disk of the slot's own: a shared one would be kept after its release, in place of a memory image."""
        arguments = self._arguments(slot, Attachment("", layers, drive=1)) | {"key": str(uuid.uuid4()), "ublk": False}
        return Path(await self._server.call("attach", slot=slot, **arguments))

    async def attach_memory(self, slot: int, key: str, layers: Layers, *, write_open: bool) -> Path:
        return await self._attach(slot, Attachment("", layers, memory_key=key, writable=write_open))

    async def _attach(self, slot: int, attachment: Attachment) -> Path:
        return (await self.attach_all(slot, [attachment]))[0].source

    async def attach_all(self, slot: int, attachments: Sequence[Attachment]) -> list[Bind]:
        wanted = [self._arguments(slot, each) for each in attachments]
        if self._has_new_server:
            paths = await self._server.call("attach_all", slot=slot, wanted=wanted)
        else:
            try:
                paths = [await self._server.call("attach", slot=slot, **arguments) for arguments in wanted]
            except HostError:  # the first release's server does not tell damage from other failures
                await self.check_layers({layer for each in attachments for layer in each.layers})
                raise
        binds = []
        for each, arguments, path in zip(attachments, wanted, map(Path, paths), strict=True):
            if each.memory_key is not None:
                self._working_sets.prefetch(each.memory_key, each.layers, path)
            elif each.drive == 0 and self.uses_ublk:  # it may have been blank, and udev or blkid has cached that
                with host_failure("drop a disk's page cache"):
                    await in_own_thread(partial(_drop_caches, [str(path)]))
            binds.append(Bind(path, each.target, each.writable, is_file=not arguments["ublk"]))
        return binds

    def _arguments(self, slot: int, attachment: Attachment) -> dict[str, object]:
        layers, drive, key = _ids(attachment.layers), attachment.drive, attachment.memory_key
        if key is not None:
            kind = Kind.MEMORY_WRITE_OPEN if attachment.writable else Kind.MEMORY
        else:
            kind, key = (
                (Kind.READ_ONLY_DISK, " ".join(layers)) if drive is None else (Kind.DISK, _disk_key(slot, drive))
            )
        ublk = self.uses_ublk and not kind.is_memory
        return {"kind": kind, "key": key, "layers": layers, "ublk": ublk, "drive": drive or 0}

    def note_restored(self, key: str, layers: Layers, pid: int) -> None:
        self._working_sets.record(key, layers, pid)

    async def release(self, slot: int) -> None:
        await self._server.call("release", slot=slot)

    async def trim_page_cache(self) -> None:
        if paths := await self._server.call("trim_page_cache"):
            with host_failure("drop a disk's page cache"):
                await in_own_thread(lambda: _drop_caches(paths))

    async def faults(self) -> Mapping[int, DiskFault]:
        faults = await self._server.call("all_faults" if self._has_new_server else "faults")
        return {slot: _FAULTS[Fault(fault)] for slot, fault in faults}

    async def fault_of(self, slot: int) -> DiskFault | None:
        if not self._has_new_server:
            return await super().fault_of(slot)
        fault = await self._server.call("fault_of", slot=slot)
        return _FAULTS[Fault(fault)] if fault else None

    async def flush_disk(self, slot: int, drive: int) -> None:
        await self._write_back(slot, drive)
        await self._server.call("flush", slot=slot, drive=drive)

    async def switch_disk(self, slot: int, drive: int) -> None:
        await self._write_back(slot, drive)
        await self._server.call("switch", slot=slot, drive=drive)

    async def _write_back(self, slot: int, drive: int) -> None:
        """Writes a block device's dirty pages back to its layer.

        The agent does this, because a block server that dies while waiting on its own device cannot be reaped.
        """
        if device := await self._server.call("block_device", slot=slot, drive=drive):
            with host_failure("flush the sandbox's disk"):
                await in_own_thread(lambda: _fsync(device))

    async def seal_disk(self, slot: int, drive: int) -> Layers:
        return tuple(Layer(*fields) for fields in await self._server.call("seal", slot=slot, drive=drive))

    async def rebase_disk(self, slot: int, drive: int, layers: Layers) -> None:
        await self._server.call("rebase", slot=slot, drive=drive, layers=_ids(layers))

    async def upper_of(self, slot: int, drive: int) -> str:
        if not self._has_new_server:
            raise HostError("the block server is too old for volumes", hint="restart agentenv-blockd, then the agent")
        return str(await self._server.call("upper_of", slot=slot, drive=drive))

    async def salvage_disk(self, upper_id: str) -> Layers:
        return tuple(Layer(*fields) for fields in await self._server.call("salvage", upper_id=upper_id))

    async def check_layers(self, layers: Collection[Layer]) -> None:
        def check() -> None:
            for layer in layers:
                self._store.check(layer.id)

        await _in_store("check layers", check)

    async def write_layer(self, layer_id: str, image: BinaryIO, parents: Layers) -> Layer:
        return await self.write_memory(layer_id, image, (), parents)

    async def write_memory(self, layer_id: str, image: BinaryIO, zeros: Sequence[range], parents: Layers) -> Layer:
        parent_ids = _ids(parents)
        return await _in_store(
            "write a layer", lambda: self._store.write_difference(layer_id, image, parent_ids, zeros)
        )

    async def merge_layers(self, layer_id: str, layers: Layers) -> Layer:
        if any(layer.remote for layer in layers):  # only the server can fetch
            what = {"layer_id": layer_id, "layers": _ids(layers), "reserve_bytes": self._reserve_bytes}
            return Layer(*await self._server.call("merge", **what))
        return await _in_store("merge layers", lambda: self._store.write_merged(layer_id, _ids(layers)))

    async def disk_bytes(self, layers: Layers) -> int:
        return await _in_store("open layers", lambda: self._store.stack(_ids(layers[-1:])).size)

    async def differing_ranges(self, one: Layers, other: Layers) -> Sequence[range]:
        return await _in_store("open layers", lambda: self._store.differing_ranges(_ids(one), _ids(other)))

    async def read_patch(self, layers: Layers, limit_bytes: int) -> MemoryPatch | None:
        if any(layer.remote for layer in layers):
            return None
        return await _in_store("read a memory patch", lambda: self._store.read_patch(_ids(layers), limit_bytes))

    async def import_layer(self, layer_id: str, blob: Blob) -> Layer:
        loop = asyncio.get_running_loop()

        def shared_tail(head: bytes) -> bytes | None:
            return asyncio.run_coroutine_threadsafe(self._shared_tail(blob, head), loop).result()

        return await _in_store(
            "store a layer", partial(layer_blobs.import_layer, self._store, layer_id, blob, shared_tail)
        )

    async def _shared_tail(self, blob: Blob, head: bytes) -> bytes | None:
        if not (blob.address and self._has_new_server):
            return None
        which = {"address": asdict(blob.address), "index_digest": blob.index_digest}
        try:
            tail = await self._server.call("shared_tail", **which, head=base64.b64encode(head).decode())
        except HostError as error:  # a pull waits for a busy registry much longer than the block server does
            log.warning("the indexes of %s are read without other nodes: %s", blob.digest, error)
            return None
        return base64.b64decode(tail) if tail else None

    async def export_layer(self, layer: Layer, scratch: BinaryIO) -> Blob:
        return await _in_store("pack a layer", lambda: layer_blobs.export_layer(self._store, layer.id, scratch))

    def last_fetch_at(self) -> float:
        try:
            return self._places.last_fetch.stat().st_mtime
        except FileNotFoundError:
            return 0

    async def limit_fetched(self, limit_bytes: int) -> None:
        await self._server.call("limit_chunks", limit_bytes=limit_bytes)

    async def detached_layers(self) -> set[str]:
        return set(await self._server.call("detached_layers"))

    async def delete_layers(self, layer_ids: Collection[str]) -> None:
        await self._server.call("delete_layers", layers=list(layer_ids))


class UblkStorage(FuseStorage):
    """Memory images are FUSE files here too: Firecracker maps only a regular file."""

    name = "ublk"
    rank = 10
    uses_ublk = True

    def checks(self) -> Sequence[Check]:
        return [*super().checks(), *ublk_checks(os.uname().release)]

    def checks_for(self, demand: Demand) -> Sequence[Check]:
        return [*super().checks_for(demand), limits.device_check(demand)]

    async def prepare_disk(self, slot: int, size_bytes: int) -> Path:
        return Path(await self._server.call("prepare", slot=slot, key=_disk_key(slot, 0), size=size_bytes))

    async def recycle(self, slot: int, size_bytes: int) -> Path | None:
        """The root disk's device stays, at the size that it has."""
        if not self._has_new_server:
            return await super().recycle(slot, size_bytes)
        if not (device := await self._server.call("recycle", slot=slot, key=_disk_key(slot, 0))):
            return await self.prepare_disk(slot, size_bytes)
        with host_failure("wipe a disk's page cache"):
            await in_own_thread(lambda: _discard_dirty_pages(device))
        return Path(device)


def ublk_checks(kernel_release: str) -> list[Check]:
    version, crashes = linux.kernel_version(kernel_release), bool(_CRASHING_KERNELS.match(kernel_release))
    switch = Path("/proc/sys/kernel/io_uring_disabled")
    return [
        Check(f"the ublk driver ({UBLK_CONTROL})", UBLK_CONTROL.exists(), how_to_get(kernel_release)),
        Check("Linux 6.5, for ublk's user copy", version >= (6, 5), "upgrade the kernel"),
        Check(
            "a kernel on which adding a ublk device does not crash (6.18.4, 6.18.5 and some of Ubuntu's 6.17 do)",
            not crashes,
            "upgrade the kernel",
        ),
        Check(
            "a kernel other than Ubuntu's 6.17, some builds of which crash when a ublk device is added",
            crashes or not _UBUNTUS_6_17.match(kernel_release),
            "upgrade the kernel",
            optional=True,
        ),
        Check(
            "io_uring",
            not switch.exists() or switch.read_text().strip() != "2",
            "sysctl kernel.io_uring_disabled=1, which allows it to root",
        ),
    ]


async def _in_store(doing: str, work: Callable[[], ResultT]) -> ResultT:
    with host_failure(doing):
        try:
            return await in_own_thread(work)
        except OSError as error:
            # The traceback's frames hold layers open, which would keep deleted ones from freeing space.
            raise error.with_traceback(None) from None


def _disk_key(slot: int, drive: int) -> str:
    return f"{slot} {drive}"


def _ids(layers: Layers) -> list[str]:
    return [layer.id for layer in layers]


def _fsync(device: str) -> None:
    with open(device, "rb", buffering=0) as file:
        os.fsync(file.fileno())


def _discard_dirty_pages(blank_device: str) -> None:
    """The kernel does so at the last close. If another program has the device open, they would reach its next disk."""
    try:
        _fsync(blank_device)
    except OSError as error:
        if error.errno != errno.EIO:  # a blank device refuses them
            raise
    _drop_caches([blank_device])


def _drop_caches(paths: Sequence[str]) -> None:
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENXIO, errno.ENODEV, errno.ESTALE):  # it has gone since
                raise
