"""What the agent and a worker say to each other. No I/O.

A worker takes new requests only under the agent that started it. Later agents keep it for the streams that it has open,
so they may meet a worker of another release. Raise VERSION with any change to these records.
"""

import marshal
from pathlib import Path
from typing import NamedTuple, get_args

VERSION = 2
_MARSHAL_FORMAT = 4


def socket_in(folder: Path) -> Path:
    """Where the worker of that folder listens. An agent that speaks another version finds nobody there."""
    return folder / f"socket-v{VERSION}"


# Either way.


class Handover(NamedTuple):
    """Comes with a client's connection."""

    received: bytes
    """All that has been read from it, from the start of the request that is to be answered next."""
    signer: str | None = None
    """The sandbox of that request, if it is a signed URL."""


# From a worker.


class Hello(NamedTuple):
    """The first message to each agent."""

    connections: int
    leases: list[tuple[int, int, str]]
    """The number, route and sandbox of each that it holds."""


class Closed(NamedTuple):
    """One of its clients' connections has closed."""


class Ask(NamedTuple):
    """Asks for a lease on behalf of one request. The answer is Granted, Refused or Elsewhere."""

    call: int
    sandbox_id: str
    port: int
    method: str
    path: str
    proof: str
    token: bytes


class Release(NamedTuple):
    lease: int


class Dial(NamedTuple):
    """Asks for a connection to a guest's port. The answer is Dialled."""

    call: int
    route: int
    port: int


# From the agent.


class Granted(NamedTuple):
    call: int
    """Also the lease's number."""
    route: int
    """Stands for one VM. No number is used twice."""
    traffic_token: str | None
    host_mask: str | None
    https_ports: tuple[int, ...]
    expose_localhost: bool


class Refused(NamedTuple):
    call: int
    status: int
    message: str
    retry_after_s: int | None


class Elsewhere(NamedTuple):
    """The sandbox is on another node."""

    call: int


class Dialled(NamedTuple):
    """Comes with a socket that has begun to connect, unless there is an `errno`."""

    call: int
    errno: int


class Revoke(NamedTuple):
    """No further request may begin under the lease."""

    lease: int


class Ended(NamedTuple):
    """The VM has stopped."""

    route: int
    reason: str


class Retire(NamedTuple):
    """The agent is stopping, and takes no more connections."""


FromWorker = Handover | Hello | Closed | Ask | Release | Dial
FromAgent = Handover | Granted | Refused | Elsewhere | Dialled | Revoke | Ended | Retire
Record = FromWorker | FromAgent

KINDS = {kind.__name__: kind for kind in get_args(Record)}


def encode(record: Record) -> bytes:
    return marshal.dumps((type(record).__name__, *record), _MARSHAL_FORMAT)


def decode(data: bytes | bytearray) -> Record:
    kind, *fields = marshal.loads(data)
    record: Record = KINDS[kind](*fields)
    return record
