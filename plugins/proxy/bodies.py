"""Transfer encodings for message bodies. No I/O."""

from collections.abc import Callable

from agentenv_host.plugin import envd
from agentenv_plugins.proxy.message import StreamError

Encoding = Callable[[list[bytes], bool], list[bytes]]
"""Takes the next pieces of a body and whether they are its last, and returns the bytes to send."""


def identity(pieces: list[bytes], are_last: bool) -> list[bytes]:
    return pieces


def chunked(pieces: list[bytes], are_last: bool) -> list[bytes]:
    chunk = [b"%x\r\n" % size, *pieces, b"\r\n"] if (size := sum(map(len, pieces))) else []
    return [*chunk, b"0\r\n\r\n"] if are_last else chunk


def chunked_frames() -> Encoding:
    """Chunked encoding that forwards only whole envd frames, so that a `last_frame` can follow at any time."""
    splitter = envd.FrameSplitter()

    def encode(pieces: list[bytes], are_last: bool) -> list[bytes]:
        try:
            return chunked([frame for piece in pieces for frame in splitter.feed(piece)], are_last)
        except ValueError as error:
            raise StreamError(str(error)) from None

    return encode


def last_frame(problem: str) -> list[bytes]:
    return chunked([envd.frame({"error": {"code": "unavailable", "message": problem}}, envd.END_OF_STREAM)], True)
