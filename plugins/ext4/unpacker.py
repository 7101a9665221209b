"""Applies the tar on standard input to an ext4 disk. It is a process of its own, so that a hostile or huge
image can neither crash the agent nor keep it waiting for the GIL.

It prints one JSON object: the digest of the uncompressed tar, or an error.
"""

import argparse
import gzip
import hashlib
import io
import json
import sys
import zlib
from pathlib import Path
from typing import IO, Any

import zstandard

from agentenv_host.plugin.compression import decompressed
from agentenv_host.plugin.errors import AgentenvError, InvalidError
from agentenv_plugins.ext4 import writer
from agentenv_plugins.ext4.tar_stream import CHUNK_BYTES, HINT


class _Filled(io.RawIOBase):
    """A pipe, whose reads are short only at its end."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return sys.stdin.buffer.readinto(buffer)  # type: ignore[union-attr, no-any-return]


class _Measured(io.RawIOBase):
    def __init__(self, stream: IO[bytes] | gzip.GzipFile, algorithm: str, limit_bytes: int) -> None:
        self._stream = stream
        self._limit_bytes = limit_bytes
        self._total_bytes = 0
        self.digest = hashlib.new(algorithm)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise InvalidError(f"cannot decompress it: {error}", hint=HINT) from error
        self._total_bytes += len(data)
        if self._total_bytes > self._limit_bytes:
            message = f"it unpacks to more than its disk holds, {self._limit_bytes >> 20} MiB"
            raise InvalidError(message, hint="raise templates.disk_gib if it really is that large")
        self.digest.update(data)
        buffer[: len(data)] = data
        return len(data)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("disk", type=Path)
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--algorithm", choices=("sha256", "sha512"), default="sha256")
    parser.add_argument("--folder", help="where a plain tar goes; without it, the tar is a layer")
    options = parser.parse_args()
    try:
        source = decompressed(io.BufferedReader(_Filled(), CHUNK_BYTES))
        measured = _Measured(source, options.algorithm, options.limit)
        tar = io.BufferedReader(measured, CHUNK_BYTES)
        if tar.peek(1):  # an empty file is an empty layer
            writer.apply_tar(options.disk, tar, whiteouts=not options.folder, folder=(options.folder or "").encode())
        while tar.read(CHUNK_BYTES):  # the digest covers the padding too
            pass
        print(json.dumps({"digest": f"{options.algorithm}:{measured.digest.hexdigest()}"}))
    except AgentenvError as error:
        print(json.dumps({"error": error.message, "hint": error.hint, "invalid": isinstance(error, InvalidError)}))


if __name__ == "__main__":
    main()
