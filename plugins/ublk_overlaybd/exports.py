"""The calls that the agent can make of the block server, which are the public methods of `Exports`."""

import base64
import hashlib
import logging
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentenv_host.plugin.blobs import BlobAddress
from agentenv_host.plugin.errors import AgentenvError, CapacityError, HostError, SourceError
from agentenv_host.plugin.mirror import open_mirror
from agentenv_plugins.ublk_overlaybd.chunk_cache import ChunkCache
from agentenv_plugins.ublk_overlaybd.engine import Disk, Failure, Stack
from agentenv_plugins.ublk_overlaybd.export import Export, ExportRecord
from agentenv_plugins.ublk_overlaybd.export_table import ExportTable
from agentenv_plugins.ublk_overlaybd.faults import Fault, Faults
from agentenv_plugins.ublk_overlaybd.fuse_front import FuseFront
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from agentenv_plugins.ublk_overlaybd.prefetch import Prefetcher
from agentenv_plugins.ublk_overlaybd.protocol import UBLK_CONTROL, Kind, Places
from agentenv_plugins.ublk_overlaybd.shared_indexes import SharedIndexes
from agentenv_plugins.ublk_overlaybd.trace_writer import TraceWriter
from agentenv_plugins.ublk_overlaybd.ublk_front import UblkFront

log = logging.getLogger(__name__)

MAX_IDLE_EXPORTS = 16
"""Shared exports are kept after their last slot is released, so that the next clone finds their page cache warm."""


def _note_fetch(marker: Path) -> None:
    with suppress(OSError):  # which would fail the guest's read
        marker.touch()


class Exports:
    def __init__(self, places: Places, tag: str, timeout_scale: float) -> None:
        self._records = places.exports
        self._records.mkdir(parents=True, exist_ok=True)
        self._chunks = ChunkCache(places.chunks)
        self._indexes = SharedIndexes()
        self._chunks.mirror = open_mirror(places.runtime, self._held)
        trace_writer = TraceWriter(places.write_traces)
        self._chunks.miss_listeners += [Prefetcher(self._chunks).note_miss, trace_writer.note_miss]
        self._chunks.miss_listeners.append(lambda *_: _note_fetch(places.last_fetch))
        threading.Thread(target=trace_writer.run_forever, daemon=True).start()
        self._store = LayerStore(places.layers, places.live_maps, chunks=self._chunks)
        self._faults = Faults(places.faults)
        self._fuse = FuseFront(places.fuse)
        self._ublk_arguments = tag, timeout_scale
        self._ublk_front: UblkFront | None = None
        self._table = ExportTable()
        self._lock = self._table.lock
        self._first_attach = weakref.WeakValueDictionary[str, threading.Lock]()
        self._recover()

    # Attaching and releasing.

    def prepare(self, slot: int, key: str, size: int) -> str:
        """A blank ublk device, which `attach` fills if it comes with this key and layers of this size."""
        record = ExportRecord(_name_of(Kind.DISK, True, key), Kind.DISK, True, 0, [], [], [slot], 0)
        return str(self._create(record, Stack(size=size)).path)

    def attach(self, slot: int, kind: str, key: str, layers: list[str], ublk: bool, drive: int) -> str:
        """Slots that ask for the same kind and key get the same export."""
        record = ExportRecord(_name_of(kind, ublk, key), Kind(kind), ublk, 0, layers, [], [slot], drive)
        return str((self._attach_disk if kind == Kind.DISK else self._attach_shared)(slot, record).path)

    def attach_all(self, slot: int, wanted: list[dict[str, Any]]) -> list[str]:
        return [self.attach(slot, **each) for each in wanted]

    def _attach_shared(self, slot: int, record: ExportRecord) -> Export:
        with self._lock:
            first_attach = self._first_attach.setdefault(record.name, threading.Lock())
        with first_attach:  # so that a burst makes one device
            with self._lock:
                if (export := self._table.get(record.name)) and slot not in export.record.slots:
                    self._note_failures(export)  # earlier ones are not this slot's
                    self._table.join(export, slot)
            if not export:
                return self._create(record, self._store.stack(record.layers))
            # Since the export was made, a layer may have been lost, or restored from a backup.
            if (sealed := self._store.stack(export.record.layers)) is not export.disk.sealed:
                export.disk.set_layers(sealed, [])
            return export

    def _attach_disk(self, slot: int, record: ExportRecord) -> Export:
        sealed = self._store.stack(record.layers)
        with self._lock:
            if not record.drive:  # before its guest has run
                self._forget_faults(slot)
            if blank := self._table.get(record.name):
                if blank.record.layers:
                    raise HostError(f"slot {slot} already has a disk {record.drive}")
                if blank.disk.size == sealed.size:
                    self._fill(blank, record.layers, sealed)
                    return blank
                self._table.drop(blank)
        self._destroy([blank] if blank else [])
        return self._create(record, sealed)

    def _fill(self, export: Export, layers: list[str], sealed: Stack) -> None:
        """Needs the lock, or the new upper layer could be taken for garbage."""
        earlier, upper = export.record.uppers, self._store.create_upper(sealed.size, layers[-1])
        with ExitStack() as undo:
            undo.callback(self._store.delete, [upper.info.uuid])
            export.update(layers=layers, uppers=[upper.info.uuid])
            undo.pop_all()
        export.disk.set_layers(sealed, [upper])
        self._store.delete(earlier)  # the first release gave a blank disk one

    def _forget_faults(self, slot: int) -> None:
        """Clears faults from the slot's time in the warm pool, which are not its new sandbox's."""
        for export in self._table.of_slot(slot):
            if export.record.kind is Kind.READ_ONLY_DISK:
                self._note_failures(export)
        self._faults.clear(slot)

    def release(self, slot: int) -> None:
        self._release(slot, None)

    def recycle(self, slot: int, key: str) -> str | None:
        """As `release`, but the ublk device of this key, if there is one, is kept as `prepare` would make it."""
        if not (root := self._table.get(_name_of(Kind.DISK, True, key))):
            self._release(slot, None)
            return None
        with root.lock:
            uppers = root.record.uppers
            root.disk.set_layers(Stack(size=root.disk.size), [])
            root.disk.take_failures()
            root.update(layers=[], uppers=[], size=root.disk.size)
        for layer_id in uppers:
            self._store.delete_upper(layer_id)
        self._release(slot, root)
        return str(root.path)

    def _release(self, slot: int, kept: Export | None) -> None:
        with self._lock:
            doomed = []
            for export in self._table.of_slot(slot):
                if export.record.kind is not Kind.DISK:
                    self._table.leave(export, slot)
                elif export is not kept:
                    doomed.append(export)
            self._faults.clear(slot)
            self._table.unserved.pop(slot, None)
            doomed += self._table.idle()[:-MAX_IDLE_EXPORTS]
            for export in doomed:
                self._table.drop(export)
        self._destroy(doomed)

    def close_if_unused(self) -> bool:
        """Remove every export and the FUSE folder, unless some slot is using one."""
        with self._lock:  # throughout, since the server is about to exit
            if any(export.record.slots for export in self._table):
                return False
            for export in self._table.idle():
                self._table.drop(export)
                self._destroy([export])
            self._fuse.close()
            return True

    def faults(self) -> list[tuple[int, Fault]]:
        """For an agent of the first release, which has no name for damage."""
        return [(slot, Fault.READ if fault is Fault.DAMAGED else fault) for slot, fault in self.all_faults()]

    def all_faults(self) -> list[tuple[int, Fault]]:
        with self._lock:  # or a slot that is being released could pass its fault on to its next user
            for export in self._table:
                self._note_failures(export)
        return list(self._faults.by_slot().items())

    def fault_of(self, slot: int) -> Fault | None:
        with self._lock:
            for export in self._table.of_slot(slot):
                self._note_failures(export)
        return self._faults.by_slot().get(slot)

    def _note_failures(self, export: Export) -> None:
        """A shared export cannot tell whose request failed, so all of its slots have the fault. Needs the lock."""
        if not (failures := export.disk.take_failures()):
            return
        self._faults.add(export.record.slots, Fault.WRITE if Failure.WRITE in failures else Fault.READ)
        if Failure.DAMAGED in failures:
            paths = export.disk.sealed.damaged_paths()
            for path in paths:
                log.error("layer %s is damaged; agentenv verify lists what that affects", path)
            for each in self._table:
                if each is export or any(file.path in paths for file in each.disk.sealed.files):
                    self._faults.add(each.record.slots, Fault.DAMAGED)

    # The steps of a capture.

    def block_device(self, slot: int, drive: int) -> str | None:
        with self._disk_of(slot, drive) as export:
            return str(export.path) if export.record.ublk else None

    def flush(self, slot: int, drive: int) -> None:
        with self._disk_of(slot, drive) as export:
            export.disk.flush()

    def switch(self, slot: int, drive: int) -> None:
        with self._disk_of(slot, drive) as export:
            with self._lock:
                self._note_failures(export)
            # A block device has a page cache, so a write may fail after the guest was told it was done.
            if export.record.ublk and self._faults.has(slot, Fault.WRITE):
                raise HostError(
                    "the sandbox's disk has lost writes, most likely to a full host disk",
                    hint="copy out what you need and kill the sandbox",
                )
            self._store.switch(export.disk, lambda uppers: export.update(uppers=[u.info.uuid for u in uppers]))

    def seal(self, slot: int, drive: int) -> list[tuple[str, int]]:
        with self._disk_of(slot, drive) as export:
            layers = [self._store.seal(upper) for upper in export.disk.uppers[:-1]]
            return [(layer.id, layer.stored_bytes) for layer in layers]

    def rebase(self, slot: int, drive: int, layers: list[str]) -> None:
        sealed = self._store.stack(layers)
        with self._disk_of(slot, drive) as export:
            *replaced, writable = export.record.uppers
            export.update(layers=layers, uppers=[writable])
            export.disk.set_layers(sealed, export.disk.uppers[-1:])
            for layer_id in replaced:
                self._store.delete_maps(layer_id)

    # Disks that outlive their VMs.

    def upper_of(self, slot: int, drive: int) -> str:
        with self._disk_of(slot, drive) as export:
            return export.record.uppers[-1]

    def salvage(self, upper_id: str) -> list[tuple[str, int]]:
        for export in self._table:
            if upper_id in export.record.uppers:
                with export.lock:  # a request of the dead VMM may still be on its way
                    export.disk.set_layers(export.disk.sealed, [])
        return [(layer.id, layer.stored_bytes) for layer in self._store.salvage(upper_id)]

    # Sharing with other nodes.

    def shared_tail(self, address: dict[str, Any], index_digest: str, head: str) -> str | None:
        """As `SharedIndexes.fetch`, in base64."""
        blob = BlobAddress(**address)
        try:
            tail = self._indexes.fetch(self._chunks.mirror, blob, index_digest, base64.b64decode(head))
        except ValueError as error:
            raise SourceError(f"cannot use the layer {blob.digest}: {error}") from error
        return None if tail is None else base64.b64encode(tail).decode()

    def _held(self, key: str, number: int) -> bytes | None:
        return self._chunks.held(key, number) or self._indexes.held(key)

    # Garbage collection.

    def trim_page_cache(self) -> list[str]:
        """Returns the paths whose cache the caller must drop, since a server must never wait on its own devices."""
        return [str(export.path) for export in self._table if export.trim_page_cache()]

    def merge(self, layer_id: str, layers: list[str], reserve_bytes: int) -> tuple[str, int]:
        self._store.reserve_bytes = reserve_bytes  # in the block server, only merges use it
        return layer_id, self._store.write_merged(layer_id, layers).stored_bytes

    def limit_chunks(self, limit_bytes: int) -> None:
        self._chunks.set_limit(limit_bytes)

    def detached_layers(self) -> list[str]:
        stored = self._store.ids()  # slow, so outside the lock
        with self._lock:
            stored -= self._table.layers_in_use()
        return list(stored)

    def delete_layers(self, layers: list[str]) -> None:
        with self._lock:
            unused = set(layers) - self._table.layers_in_use()
            doomed = [export for export in self._table.idle() if not unused.isdisjoint(export.record.layers)]
            for export in doomed:
                self._table.drop(export)
        self._destroy(doomed)
        self._store.delete(unused)

    @contextmanager
    def _disk_of(self, slot: int, drive: int) -> Iterator[Export]:
        with self._lock:
            exports = self._table.of_slot(slot)
        for export in exports:
            if export.record.kind is Kind.DISK and export.record.drive == drive:
                with export.lock:
                    yield export
                return
        raise HostError(f"the block server has no disk for slot {slot}", hint="see its log for the reason")

    # Creating, removing and recovering exports.

    def _ublk(self) -> UblkFront:
        with self._lock:
            self._ublk_front = self._ublk_front or UblkFront(*self._ublk_arguments)
            return self._ublk_front

    def _open_disk(self, record: ExportRecord) -> Disk:
        uppers = [self._store.open_upper(layer_id) for layer_id in record.uppers]
        if record.layers:
            return Disk(self._store.stack(record.layers), uppers, uncached=record.kind.is_memory)
        return Disk(Stack(size=record.size or uppers[0].info.virtual_bytes), uppers)

    def _add_device(self, disk: Disk, record: ExportRecord) -> int:
        """At the kernel's device limit, a blank device is removed to make room for one that a sandbox needs."""
        while True:
            try:
                return self._ublk().add(disk, writable=record.kind is Kind.DISK)
            except CapacityError:
                with self._lock:
                    if not (record.layers and (blanks := [each for each in self._table if not each.record.layers])):
                        raise
                    self._table.drop(blanks[-1])
            self._destroy(blanks[-1:])

    def _add_front(self, disk: Disk, record: ExportRecord) -> tuple[int, Path]:
        if not record.ublk:
            with self._lock:
                number = time.monotonic_ns()  # never the same twice while the folder is mounted
                return number, self._fuse.add(number, disk, record.kind)
        number = self._add_device(disk, record)
        with ExitStack() as undo:
            undo.callback(self._ublk().remove, number)
            path = self._ublk().node(number)
            undo.pop_all()
        return number, path

    def _create(self, record: ExportRecord, sealed: Stack) -> Export:
        disk = Disk(sealed, uncached=record.kind.is_memory)
        number, path = self._add_front(disk, record)
        record = replace(record, number=number, size=disk.size)
        export = Export(record, disk, path, self._records / f"{record.name}.json")
        with ExitStack() as undo:
            undo.callback(self._destroy, [export])
            with self._lock:
                if record.kind is Kind.DISK and record.layers:
                    self._fill(export, record.layers, sealed)
                else:
                    export.update()
                self._table.add(export)
            undo.pop_all()
        return export

    def _destroy(self, exports: Sequence[Export]) -> None:
        """Of those that have left the table. One that fails returns to it, for the call to be made again."""
        for at, export in enumerate(exports):
            try:
                with export.lock:
                    (self._ublk() if export.record.ublk else self._fuse).remove(export.record.number)
            except BaseException:
                with self._lock:
                    for each in exports[at:]:
                        if not self._table.get(each.record.name):
                            self._table.add(each)
                raise
            for layer_id in export.record.uppers:
                self._store.delete_upper(layer_id)

    def _recover(self) -> None:
        for record_path in self._records.glob("*.json"):
            record = ExportRecord.load(record_path)
            try:
                disk = self._open_disk(record)
                if record.ublk:
                    self._ublk().recover(record.number, disk)
                    path = self._ublk().node(record.number)
                else:
                    path = self._fuse.add(record.number, disk, record.kind)
                    if not self._fuse.is_inherited:
                        self._faults.add(record.slots, Fault.LOST)
            except (AgentenvError, OSError, ValueError) as error:
                log.error("cannot serve the %s of slots %s again: %s", record.kind, record.slots, error)
                self._faults.add(record.slots, Fault.LOST)
                for slot in record.slots:
                    self._table.unserved.setdefault(slot, set()).update(record.uppers)
                record_path.unlink()
            else:
                self._table.add(Export(record, disk, path, record_path))
        self._fuse.serve()
        if UBLK_CONTROL.exists():
            known = [export.record.number for export in self._table if export.record.ublk]
            for number in self._ublk().orphans(known):
                log.warning("removing ublk device %d, which was left half made", number)
                self._ublk().remove(number)


def _name_of(kind: str, ublk: bool, key: str) -> str:
    return hashlib.sha256(f"{kind} {ublk} {key}".encode()).hexdigest()[:32]
