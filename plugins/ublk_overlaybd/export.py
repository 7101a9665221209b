"""One disk or memory image that the block server offers, and the record that lets the next server go on."""

import dataclasses
import json
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.protocol import Kind

FORMAT = 1


@dataclass(frozen=True)
class ExportRecord:
    name: str
    kind: Kind
    ublk: bool
    number: int
    """The ublk device's number, or the FUSE node's id."""
    layers: list[str]
    uppers: list[str]
    slots: list[int]
    drive: int
    """Which of its slot's disks a writable one is."""

    @classmethod
    def load(cls, path: Path) -> "ExportRecord":
        fields = json.loads(path.read_bytes())
        if fields.pop("format") != FORMAT:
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

    def update(self, **changes: Any) -> None:
        """Records live on a tmpfs, so a rename is all that it takes to outlast a kill."""
        record = dataclasses.replace(self.record, **changes)
        draft = self.record_path.with_suffix(".draft")
        draft.write_text(json.dumps({"format": FORMAT} | vars(record)))
        draft.replace(self.record_path)
        self.record = record
