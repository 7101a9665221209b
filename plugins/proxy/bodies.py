"""The forms in which a body is written. No I/O."""

from collections.abc import Callable

from agentenv_host.plugin import envd
from agentenv_plugins.proxy.message import WireError

Encoding = Callable[[list[bytes], bool], list[bytes]]
"""From the next pieces of a body, and whether they are its last, to what is sent."""


def as_it_is(pieces: list[bytes], are_last: bool) -> list[bytes]:
    return pieces


def in_chunks(pieces: list[bytes], are_last: bool) -> list[bytes]:
    chunk = [b"%x\r\n" % size, *pieces, b"\r\n"] if (size := sum(map(len, pieces))) else []
    return [*chunk, b"0\r\n\r\n"] if are_last else chunk


def in_whole_frames() -> Encoding:
    """For one of envd's streams, so that a `last_frame` can follow at any time."""
    splitter = envd.FrameSplitter()

    def encode(pieces: list[bytes], are_last: bool) -> list[bytes]:
        try:
            return in_chunks([frame for piece in pieces for frame in splitter.feed(piece)], are_last)
        except ValueError as error:
            raise WireError(str(error)) from None

    return encode


def last_frame(problem: str) -> list[bytes]:
    return in_chunks([envd.frame({"error": {"code": "unavailable", "message": problem}}, envd.END_OF_STREAM)], True)
