"""One disk or memory image that the block server serves, and the record from which a restarted server recovers it."""

import json
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentenv_host.plugin.files import write_whole
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.protocol import Kind

FORMAT = 2
"""Version 1 had no `size`, and gave a blank disk an upper layer."""
TRIM_ROUNDS = (0, 1, 2, 4, 8, 16, 32)
"""The rounds after a disk's last use in which its cache is dropped. The first only starts writeback, which is slow."""
UNMAPPED_KEPT_S = 30
"""How long a memory image stays cached for a next clone."""


@dataclass(frozen=True)
class ExportRecord:
    name: str
    kind: Kind
    ublk: bool
    number: int
    """The ublk device's number, or the FUSE node's id."""
    layers: list[str]
    """Empty for a blank disk, which waits for its slot's next sandbox."""
    uppers: list[str]
    slots: list[int]
    drive: int
    """Which of its slot's disks a writable one is."""
    size: int = 0

    @classmethod
    def load(cls, path: Path) -> "ExportRecord":
        fields = json.loads(path.read_bytes())
        if fields.pop("format") > FORMAT:
            raise ValueError(f"{path} was written by a newer block server")
        return cls(**fields | {"kind": Kind(fields["kind"])})


@dataclass
class Export:
    record: ExportRecord
    disk: Disk
    path: Path
    """Where a VMM opens it."""
    record_path: Path
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Serialises the steps of a capture, and removal."""
    attached_at: float = field(default_factory=time.monotonic)
    """When it was last seen to have a slot."""
    idle_rounds: int = TRIM_ROUNDS[-1]

    def trim_page_cache(self) -> bool:
        """Drops the page cache of its upper layers. Returns whether that of `path` should be dropped too.

        A guest caches its own disk, so the host's cache is useful only for sealed layers, which guests share.
        """
        record, now = self.record, time.monotonic()
        is_memory = record.kind.is_memory
        if record.slots:
            self.attached_at = now
        if self.disk.was_used():
            self.idle_rounds = -1
        if is_memory and now - self.attached_at < UNMAPPED_KEPT_S:
            return False
        self.idle_rounds += 1
        if self.idle_rounds not in TRIM_ROUNDS:
            return False
        for upper in self.disk.uppers:
            os.posix_fadvise(upper.data.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return is_memory or record.ublk

    def update(self, **changes: Any) -> None:
        """Saves the changed record. It is on a tmpfs, so an atomic rename is enough to survive a kill."""
        record = ExportRecord(**vars(self.record) | changes)
        write_whole(self.record_path, json.dumps({"format": FORMAT} | vars(record)), durable=False)
        self.record = record
