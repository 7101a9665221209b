"""Applies the tar on standard input to an ext4 disk. It is a confined process of its own, so that a hostile or huge
image can neither harm the host nor keep the agent waiting for the GIL. One thread decompresses and hashes the tar
while another writes its files.

It prints one JSON object: the digest of the uncompressed tar, or an error.
"""

import gzip
import hashlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zstandard
from zlib_ng import gzip_ng, zlib_ng

from agentenv_host.plugin.compression import decompressed
from agentenv_host.plugin.errors import AgentenvError, InvalidError, host_failure
from agentenv_plugins.ext4 import writer
from agentenv_plugins.ext4.confinement import confine, forbid_new_tasks
from agentenv_plugins.ext4.job import OUT_OF_MEMORY, Job
from agentenv_plugins.ext4.read_ahead import ReadAhead
from agentenv_plugins.ext4.tar_stream import CHUNK_BYTES, HINT

GZIP_MAGIC = b"\x1f\x8b"
MAX_MESSAGE_CHARACTERS = 2048


class _Filled(io.RawIOBase):
    """A pipe, whose reads are short only at its end."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return sys.stdin.buffer.readinto(buffer)  # type: ignore[union-attr, no-any-return]


def _tar_chunks(limit_bytes: int, update_digest: Callable[[bytes], None]) -> Iterator[bytes]:
    forbid_new_tasks()  # this runs in the second thread, which is the last
    stdin: io.BufferedReader = io.BufferedReader(_Filled(), CHUNK_BYTES)
    is_gzip = stdin.peek().startswith(GZIP_MAGIC)
    # zlib-ng is faster than the standard library's gzip, and needs the GIL far less often.
    source = gzip_ng.open(stdin) if is_gzip else decompressed(stdin)  # type: ignore[no-untyped-call]
    total_bytes = 0
    try:
        while chunk := source.read(CHUNK_BYTES):
            if (total_bytes := total_bytes + len(chunk)) > limit_bytes:
                message = f"it unpacks to more than its disk holds, {limit_bytes >> 20} MiB"
                raise InvalidError(message, hint="raise templates.disk_gib if it really is that large")
            update_digest(chunk)
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib_ng.error, zstandard.ZstdError) as error:  # type: ignore[misc]
        if "not enough memory" in str(error):  # zstd, for a large window
            raise MemoryError from error
        raise InvalidError(f"cannot decompress it: {error}", hint=HINT) from error


def _unpack(job: Job) -> str:
    digest = hashlib.new(job["algorithm"])
    disk = writer.open_disk(Path(job["disk"]))
    with host_failure("confine the unpacker"):
        confine([disk.fileno()], job["memory_bytes"], job["processor_s"])
    tar = io.BufferedReader(ReadAhead(_tar_chunks(job["limit_bytes"], digest.update)), CHUNK_BYTES)
    if tar.peek(1):  # an empty file is an empty layer
        writer.write_tar(disk, tar, is_layer=not job["folder"], folder=(job["folder"] or "").encode())
    while tar.read(CHUNK_BYTES):  # the digest covers the padding too
        pass
    return f"{job['algorithm']}:{digest.hexdigest()}"


def main() -> None:
    try:
        print(json.dumps({"digest": _unpack(json.loads(sys.argv[1]))}))
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except AgentenvError as error:
        message = error.message[:MAX_MESSAGE_CHARACTERS]
        print(json.dumps({"error": message, "hint": error.hint, "invalid": isinstance(error, InvalidError)}))


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # after an error the other thread may be reading standard input, and Python would abort over that
