"""The two files through which the agent and the mirror in the block server talk. This is a stored format.

They are on the home's tmpfs, so either process can restart while the other is down. The block server may be older than
the agent, so keys may be added but never changed.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.files import write_whole

FORMAT = 1


@dataclass(frozen=True)
class Setup:
    """From the agent."""

    node_id: str
    bind: str
    port: int
    identity: str = field(repr=False)
    """The key and the certificate that all nodes have, as PEM."""
    timeout_s: float
    patience_s: float
    peers: dict[str, str] = field(default_factory=dict, compare=False)
    """The URL of each other node's mirror, by id. They change without the mirror being started again."""


@dataclass
class Status:
    """From the block server. It counts unpacked bytes, of layers that can be shared, since the mirror started."""

    port: int | None = None
    """None unless it listens."""
    peers: int = 0
    bytes_from_peers: int = 0
    bytes_from_origins: int = 0
    bytes_to_peers: int = 0
    failed_requests: int = 0
    wrong_chunks: int = 0


RecordT = TypeVar("RecordT", Setup, Status)


class Files:
    def __init__(self, runtime: Path) -> None:
        self._setup = runtime / "mirror-setup"
        self._status = runtime / "mirror-status"

    def setup_version(self) -> tuple[int, int] | None:
        """It differs after each write."""
        try:
            found = self._setup.stat()
        except FileNotFoundError:
            return None
        return found.st_ino, found.st_mtime_ns

    def read_setup(self) -> Setup | None:
        return _read(self._setup, Setup)

    def write_setup(self, setup: Setup) -> None:
        _write(self._setup, setup)

    def remove_setup(self) -> None:
        self._setup.unlink(missing_ok=True)

    def read_status(self) -> Status:
        return _read(self._status, Status) or Status()

    def write_status(self, status: Status) -> None:
        _write(self._status, status)


def _write(path: Path, record: Setup | Status) -> None:
    write_whole(path, json.dumps({"format": FORMAT} | dataclasses.asdict(record)), durable=False)


def _read(path: Path, kind: type[RecordT]) -> RecordT | None:
    try:
        found: dict[str, Any] = json.loads(path.read_text())
    except FileNotFoundError:
        return None
    if found["format"] > FORMAT:
        raise HostError(f"{path} is from a newer version", hint="restart agentenv-blockd")
    return kind(**{each.name: found[each.name] for each in dataclasses.fields(kind) if each.name in found})
