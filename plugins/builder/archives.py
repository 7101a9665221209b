"""An image on disk, as the plain tar that the agent takes."""

import gzip
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import zstandard

from agentenv_host.plugin.compression import decompressed
from agentenv_host.plugin.errors import InvalidError

CHUNK_BYTES = 1 << 20


def archive_chunks(path: Path) -> Iterator[bytes]:
    try:
        if path.is_dir():
            yield from _tar_of(path)
        else:
            with path.open("rb") as file:
                yield from _chunks(decompressed(file))
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise InvalidError(f"cannot read {path}: {error}") from error


def _tar_of(layout: Path) -> Iterator[bytes]:
    if not any((layout / name).exists() for name in ("index.json", "manifest.json")):
        raise InvalidError(f"{layout} is not an OCI layout: it has no index.json")
    for path in sorted(path for path in layout.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            header = tarfile.TarInfo(str(path.relative_to(layout)))
            header.size = os.fstat(file.fileno()).st_size
            yield header.tobuf()
            yield from _chunks(file)
            yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _chunks(file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")
