"""Records which slots have had I/O errors. Each is a file, so that the record survives a restart of the server."""

import enum
import logging
import threading
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger(__name__)


class Fault(enum.IntEnum):
    """In order of severity."""

    READ = 1
    WRITE = 2
    LOST = 3


class Faults:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._worst: dict[int, Fault] = {}
        for slot, _, name in sorted((path.name.partition(".") for path in folder.iterdir()), key=lambda n: Fault[n[2]]):
            self._worst[int(slot)] = Fault[name]

    def add(self, slots: Iterable[int], fault: Fault) -> None:
        with self._lock:
            for slot in slots:
                if fault > self._worst.get(slot, 0):
                    log.error("slot %d has a fault: %s", slot, fault.name.lower())
                    (self._folder / f"{slot}.{fault.name}").touch()
                    self._worst[slot] = fault

    def clear(self, slot: int) -> None:
        with self._lock:
            if self._worst.pop(slot, None):
                for path in self._folder.glob(f"{slot}.*"):
                    path.unlink()

    def by_slot(self) -> dict[int, Fault]:
        with self._lock:
            return dict(self._worst)
