"""The block server's table of exports. Its public methods are the calls that the agent can make."""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from agentenv_host.plugin.errors import AgentenvError, CapacityError, HostError
from agentenv_plugins.ublk_overlaybd.chunk_cache import ChunkCache
from agentenv_plugins.ublk_overlaybd.engine import Disk, Stack
from agentenv_plugins.ublk_overlaybd.export import Export, ExportRecord
from agentenv_plugins.ublk_overlaybd.faults import Fault, Faults
from agentenv_plugins.ublk_overlaybd.fuse_front import FuseFront
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from agentenv_plugins.ublk_overlaybd.lsmt import NO_PARENT
from agentenv_plugins.ublk_overlaybd.prefetch import Prefetcher
from agentenv_plugins.ublk_overlaybd.protocol import UBLK_CONTROL, Kind, Places
from agentenv_plugins.ublk_overlaybd.trace_writer import TraceWriter
from agentenv_plugins.ublk_overlaybd.ublk_front import UblkFront

log = logging.getLogger(__name__)

MAX_IDLE_EXPORTS = 16
"""Shared exports are kept after their last slot is released, so that the next clone finds their page cache warm."""


class Exports:
    def __init__(self, places: Places, tag: str, timeout_scale: float) -> None:
        self._records = places.exports
        self._records.mkdir(parents=True, exist_ok=True)
        self._chunks = ChunkCache(places.chunks)
        trace_writer = TraceWriter(places.write_traces)
        self._chunks.miss_listeners += [Prefetcher(self._chunks).note_miss, trace_writer.note_miss]
        threading.Thread(target=trace_writer.run_forever, daemon=True).start()
        self._store = LayerStore(places.layers, places.live_maps, chunks=self._chunks)
        self._faults = Faults(places.faults)
        self._fuse = FuseFront(places.fuse)
        self._ublk_arguments = tag, timeout_scale
        self._ublk_front: UblkFront | None = None
        self._lock = threading.RLock()
        self._exports: dict[str, Export] = {}
        """By name, least recently attached first."""
        self._recover()

    # Attaching and releasing.

    def prepare(self, slot: int, key: str, size: int) -> str:
        """A blank ublk device, which `attach` fills if it comes with this key and layers of this size."""
        name = _name_of(Kind.DISK, True, key)
        with self._lock:
            self._create(ExportRecord(name, Kind.DISK, True, 0, [], [], [slot], 0), Stack(size=size))
            return str(self._exports[name].path)

    def attach(self, slot: int, kind: str, key: str, layers: list[str], ublk: bool, drive: int) -> str:
        """Slots that ask for the same kind and key get the same export."""
        name = _name_of(kind, ublk, key)
        shared = None if kind == Kind.DISK else self._exports.get(name)
        sealed = shared.disk.sealed if shared else self._store.stack(layers)  # slow, so outside the lock
        with self._lock:
            if kind == Kind.DISK:
                self._take_over_blank(name, layers, sealed)
            if name not in self._exports:
                self._create(ExportRecord(name, Kind(kind), ublk, 0, layers, [], [slot], drive), sealed)
            if kind == Kind.DISK and not drive:  # before its guest has run
                self._forget_faults(slot)
            export = self._exports[name] = self._exports.pop(name)
            if slot not in export.record.slots:
                self._note_failures(export)  # earlier ones are not this slot's
                export.update(slots=[*export.record.slots, slot])
            return str(export.path)

    def _take_over_blank(self, name: str, layers: list[str], sealed: Stack) -> None:
        if not (export := self._exports.get(name)):
            return
        if export.record.layers:
            raise HostError(f"slot {export.record.slots[0]} already has a disk {export.record.drive}")
        if export.disk.size != sealed.size:
            self._remove(export)
            return
        blank, upper = export.record.uppers, self._store.create_upper(sealed.size, layers[-1])
        export.update(layers=layers, uppers=[upper.info.uuid])
        export.disk.set_layers(sealed, [upper])
        self._store.delete(blank)

    def _forget_faults(self, slot: int) -> None:
        """Clears faults from the slot's time in the warm pool, which are not its new sandbox's."""
        for export in self._exports.values():
            if export.record.kind is Kind.READ_ONLY_DISK and slot in export.record.slots:
                self._note_failures(export)
        self._faults.clear(slot)

    def release(self, slot: int) -> None:
        with self._lock:
            for export in [export for export in self._exports.values() if slot in export.record.slots]:
                if export.record.kind is Kind.DISK:
                    self._remove(export)
                else:
                    export.update(slots=[other for other in export.record.slots if other != slot])
            self._faults.clear(slot)
            for export in self._idle()[:-MAX_IDLE_EXPORTS]:
                self._remove(export)

    def close_if_unused(self) -> bool:
        """Remove every export and the FUSE folder, unless some slot is using one."""
        with self._lock:
            if len(self._idle()) < len(self._exports):
                return False
            for export in self._idle():
                self._remove(export)
            self._fuse.close()
            return True

    def faults(self) -> list[tuple[int, Fault]]:
        with self._lock:  # or a slot that is being released could pass its fault on to its next user
            for export in self._exports.values():
                self._note_failures(export)
        return list(self._faults.by_slot().items())

    def _note_failures(self, export: Export) -> None:
        """A shared export cannot tell whose request failed, so all of its slots have the fault."""
        read, write = export.disk.take_failures()
        if read or write:
            self._faults.add(export.record.slots, Fault.WRITE if write else Fault.READ)

    # The steps of a capture.

    def block_device(self, slot: int, drive: int) -> str | None:
        with self._disk_of(slot, drive) as export:
            return str(export.path) if export.record.ublk else None

    def flush(self, slot: int, drive: int) -> None:
        with self._disk_of(slot, drive) as export:
            export.disk.flush()

    def switch(self, slot: int, drive: int) -> None:
        with self._disk_of(slot, drive) as export:
            self._note_failures(export)
            # A block device has a page cache, so a write may fail after the guest was told it was done.
            if export.record.ublk and self._faults.by_slot().get(slot) is Fault.WRITE:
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

    # Garbage collection.

    def trim_page_cache(self) -> list[str]:
        """Returns the paths whose cache the caller must drop, since a server must never wait on its own devices."""
        return [str(export.path) for export in list(self._exports.values()) if export.trim_page_cache()]

    def merge(self, layer_id: str, layers: list[str], reserve_bytes: int) -> tuple[str, int]:
        self._store.reserve_bytes = reserve_bytes  # in the block server, only merges use it
        return layer_id, self._store.write_merged(layer_id, layers).stored_bytes

    def limit_chunks(self, limit_bytes: int) -> None:
        self._chunks.set_limit(limit_bytes)

    def detached_layers(self) -> list[str]:
        stored = self._store.ids()  # slow, so outside the lock
        with self._lock:
            stored -= self._layers_in_use()
        return list(stored)

    def delete_layers(self, layers: list[str]) -> None:
        with self._lock:
            unused = set(layers) - self._layers_in_use()
            for export in self._idle():
                if not unused.isdisjoint(export.record.layers):
                    self._remove(export)
        self._store.delete(unused)

    def _layers_in_use(self) -> set[str]:
        records = (export.record for export in self._exports.values())
        return {layer for record in records if record.slots for layer in record.layers + record.uppers}

    def _idle(self) -> list[Export]:
        return [export for export in self._exports.values() if not export.record.slots]

    @contextmanager
    def _disk_of(self, slot: int, drive: int) -> Iterator[Export]:
        for export in list(self._exports.values()):
            if export.record.kind is Kind.DISK and (export.record.slots, export.record.drive) == ([slot], drive):
                with export.lock:
                    yield export
                return
        raise HostError(f"the block server has no disk for slot {slot}", hint="see its log for the reason")

    # Creating, removing and recovering exports.

    def _ublk(self) -> UblkFront:
        self._ublk_front = self._ublk_front or UblkFront(*self._ublk_arguments)
        return self._ublk_front

    def _open_disk(self, record: ExportRecord) -> Disk:
        uppers = [self._store.open_upper(layer_id) for layer_id in record.uppers]
        sealed = self._store.stack(record.layers) if record.layers else Stack(size=uppers[0].info.virtual_bytes)
        return Disk(sealed, uppers, uncached=record.kind.is_memory)

    def _add_device(self, disk: Disk, *, is_blank: bool) -> int:
        """At the kernel's device limit, a blank device is removed to make room for one that a sandbox needs."""
        try:
            return self._ublk().add(disk)
        except CapacityError:
            blanks = [export for export in self._exports.values() if not export.record.layers]
            if is_blank or not blanks:
                raise
        self._remove(blanks[-1])
        return self._ublk().add(disk)

    def _create(self, record: ExportRecord, sealed: Stack) -> None:
        with ExitStack() as undo:
            disk = Disk(sealed, uncached=record.kind.is_memory)
            if record.kind is Kind.DISK:
                parent = record.layers[-1] if record.layers else NO_PARENT
                disk.set_layers(sealed, [self._store.create_upper(disk.size, parent)])
            uppers = [upper.info.uuid for upper in disk.uppers]
            undo.callback(self._store.delete, uppers)
            if record.ublk:
                number = self._add_device(disk, is_blank=not record.layers)
                undo.callback(self._ublk().remove, number)
                path = self._ublk().node(number)
            else:
                number = time.monotonic_ns()  # never the same twice while the folder is mounted
                path = self._fuse.add(number, disk, record.kind)
                undo.callback(self._fuse.remove, number)
            export = Export(record, disk, path, self._records / f"{record.name}.json")
            export.update(number=number, uppers=uppers)
            undo.pop_all()
        self._exports[record.name] = export

    def _remove(self, export: Export) -> None:
        with export.lock:
            record = export.record
            # First, since the kernel reuses device numbers. From here a crash leaves only an orphaned device.
            export.record_path.unlink(missing_ok=True)
            (self._ublk() if record.ublk else self._fuse).remove(record.number)
            del self._exports[record.name]
            for layer_id in record.uppers:
                self._store.delete_maps(layer_id)
            # A sealed layer may be in a snapshot by now, so it is left to the agent's garbage collector.
            self._store.delete([layer for layer in record.uppers if not self._store.is_sealed(layer)])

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
                record_path.unlink()
            else:
                self._exports[record.name] = Export(record, disk, path, record_path)
        self._fuse.serve()
        if UBLK_CONTROL.exists():
            known = [export.record.number for export in self._exports.values() if export.record.ublk]
            for number in self._ublk().orphans(known):
                log.warning("removing ublk device %d, which was left half made", number)
                self._ublk().remove(number)


def _name_of(kind: str, ublk: bool, key: str) -> str:
    return hashlib.sha256(f"{kind} {ublk} {key}".encode()).hexdigest()[:32]
