"""The protocol between the agent and the block server. A call is one line of JSON each way.

The block server is not restarted when the agent is upgraded, so calls may be added but never changed.
"""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentenv_host.plugin.daemons import KEEPING_OPEN
from agentenv_host.plugin.errors import AgentenvError, CapacityError, DamagedError, HostError

VERSION = 1
SECOND_RELEASE = "second-release"
"""A file beside the socket of a server that has `all_faults`, `attach_all`, `fault_of`, `recycle`, `salvage`,
`shared_tail` and `upper_of`, and whose FUSE disks can be truncated to their own size."""
UBLK_CONTROL = Path("/dev/ublk-control")


class Kind(enum.StrEnum):
    DISK = "disk"
    READ_ONLY_DISK = "read-only-disk"
    MEMORY = "memory"
    MEMORY_WRITE_OPEN = "memory-write-open"

    @property
    def is_memory(self) -> bool:
        return self in (Kind.MEMORY, Kind.MEMORY_WRITE_OPEN)


@dataclass(frozen=True)
class Places:
    """The paths of the block server's files."""

    runtime: Path
    layers: Path
    chunks: Path
    live_maps: Path
    exports: Path
    faults: Path
    fuse: Path
    socket: Path
    lock: Path
    write_traces: Path
    """The server writes traces while this file exists. An older one ignores it, where it would fail a new call."""
    last_fetch: Path
    """The server touches this file whenever a reader has to wait for a chunk."""

    @classmethod
    def of(cls, home: Path, runtime: Path) -> "Places":
        own = runtime / "blockd"
        persistent = home / "layers", home / "chunks"
        names = "maps", "exports", "faults", "fuse", "socket", "lock", "write-traces", "last-fetch"
        return cls(runtime, *persistent, *(own / name for name in names))


def encode_call(method: str, arguments: Mapping[str, object]) -> bytes:
    return _line({"version": VERSION, "method": method, "arguments": arguments})


def decode_call(line: bytes) -> tuple[str, dict[str, Any]]:
    call = json.loads(line)
    if call["version"] > VERSION:
        raise HostError("the block server is older than the agent", hint="restart agentenv-blockd")
    return call["method"], call["arguments"]


def encode_result(result: object) -> bytes:
    return _line({"result": result}, KEEPING_OPEN)


def encode_error(error: AgentenvError) -> bytes:
    fields = {"error": error.message, "hint": error.hint, "capacity": isinstance(error, CapacityError)}
    return _line(fields | {"damaged": isinstance(error, DamagedError)}, KEEPING_OPEN)


def decode_reply(line: bytes) -> Any:
    reply = json.loads(line)
    if "error" in reply:
        kind = CapacityError if reply["capacity"] else DamagedError if reply.get("damaged") else HostError
        raise kind(reply["error"], hint=reply["hint"])
    return reply["result"]


def _line(message: object, end: bytes = b"\n") -> bytes:
    return json.dumps(message).encode() + end
