"""The envelopes of a Connect stream: a flag byte, a big-endian length, then JSON."""

import json
import struct

from .errors import InvalidRequest

MESSAGE = 0
END_OF_STREAM = 2

_PREFIX = struct.Struct(">BI")


def frame(payload: bytes, flags: int = MESSAGE) -> bytes:
    return _PREFIX.pack(flags, len(payload)) + payload


def json_frame(value: object, flags: int = MESSAGE) -> bytes:
    return frame(json.dumps(value).encode(), flags)


def only_message(body: bytes | bytearray) -> bytes:
    """The payload of a request stream that must hold exactly one message."""
    if len(body) >= _PREFIX.size and _PREFIX.unpack_from(body) == (MESSAGE, len(body) - _PREFIX.size):
        return bytes(body[_PREFIX.size :])
    raise InvalidRequest("the request must be exactly one uncompressed Connect message")


def take_message(buffer: bytearray, limit_bytes: int) -> bytes | None:
    """Remove the first message of a request stream and return its payload, or None if it has yet to arrive."""
    if len(buffer) < _PREFIX.size:
        return None
    flags, size = _PREFIX.unpack_from(buffer)
    if flags != MESSAGE or size > limit_bytes:
        raise InvalidRequest(f"each Connect message must be uncompressed and at most {limit_bytes} bytes")
    end = _PREFIX.size + size
    if len(buffer) < end:
        return None
    payload = bytes(buffer[_PREFIX.size : end])
    del buffer[:end]
    return payload
