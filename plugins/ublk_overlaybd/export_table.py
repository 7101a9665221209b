"""The block server's exports, indexed so that no call about one slot looks at another's. Callers hold its lock."""

import threading
from collections.abc import Iterator

from agentenv_plugins.ublk_overlaybd.export import Export


class ExportTable:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Never held while a device is added or deleted, nor while waiting for an export's own lock."""
        self._by_name: dict[str, Export] = {}
        self._by_slot: dict[int, dict[str, Export]] = {}
        self._idle: dict[str, Export] = {}
        self.unserved: dict[int, set[str]] = {}
        """By slot, the upper layers of the disks that could not be recovered, which may yet be salvaged."""

    def __iter__(self) -> Iterator[Export]:
        """Needs no lock."""
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> Export | None:
        return self._by_name.get(name)

    def of_slot(self, slot: int) -> list[Export]:
        return list(self._by_slot.get(slot, {}).values())

    def idle(self) -> list[Export]:
        """Those that have no slot, the longest idle first."""
        return list(self._idle.values())

    def layers_in_use(self) -> set[str]:
        records = (export.record for export in self._by_name.values())
        served = {layer for record in records if record.slots for layer in record.layers + record.uppers}
        return served.union(*self.unserved.values())

    def add(self, export: Export) -> None:
        record = export.record
        self._by_name[record.name] = export
        for slot in record.slots:
            self._by_slot.setdefault(slot, {})[record.name] = export
        if not record.slots:
            self._idle[record.name] = export

    def drop(self, export: Export) -> None:
        """Its record goes first, since the kernel reuses device numbers. From here a crash leaves only an orphan."""
        record = export.record
        export.record_path.unlink(missing_ok=True)
        del self._by_name[record.name]
        self._idle.pop(record.name, None)
        for slot in record.slots:
            del self._by_slot[slot][record.name]

    def join(self, export: Export, slot: int) -> None:
        export.update(slots=[*export.record.slots, slot])
        self._by_slot.setdefault(slot, {})[export.record.name] = export
        self._idle.pop(export.record.name, None)

    def leave(self, export: Export, slot: int) -> None:
        (others := export.record.slots.copy()).remove(slot)
        export.update(slots=others)
        del self._by_slot[slot][export.record.name]
        if not others:
            self._idle[export.record.name] = export
