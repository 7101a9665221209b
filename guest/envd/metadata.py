"""The clients' labels on files, kept as extended attributes."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress

from .errors import InvalidRequest

HEADER_PREFIX = "x-metadata-"
ATTRIBUTE_PREFIX = "user.e2b."
MAX_KEY_BYTES = 255 - len(ATTRIBUTE_PREFIX)
# ext4 keeps a file's attributes in one block, and would report an excess as a full disk.
MAX_TOTAL_BYTES = 4000
PAIR_OVERHEAD_BYTES = 28


def metadata_in(headers: Mapping[str, str]) -> dict[str, str]:
    metadata = {
        name.removeprefix(HEADER_PREFIX): value for name, value in headers.items() if name.startswith(HEADER_PREFIX)
    }
    for key, value in metadata.items():
        if not (0 < len(key) <= MAX_KEY_BYTES and (key + value).isascii() and (key + value).isprintable()):
            raise InvalidRequest(f"metadata {key!r} must be printable ASCII, with a key of 1 to {MAX_KEY_BYTES} bytes")
    if sum(len(key) + len(value) + PAIR_OVERHEAD_BYTES for key, value in metadata.items()) > MAX_TOTAL_BYTES:
        raise InvalidRequest(f"the metadata is larger than {MAX_TOTAL_BYTES} bytes")
    return metadata


def read_metadata(path: str) -> dict[str, str]:
    metadata = {}
    for key in _keys(path):
        with suppress(OSError):  # Removed since it was listed.
            metadata[key] = os.getxattr(path, ATTRIBUTE_PREFIX + key).decode(errors="replace")
    return metadata


def replace_metadata(fd: int, metadata: Mapping[str, str]) -> None:
    for key in _keys(fd):
        os.removexattr(fd, ATTRIBUTE_PREFIX + key)
    for key, value in metadata.items():
        os.setxattr(fd, ATTRIBUTE_PREFIX + key, value.encode())


def _keys(file: str | int) -> list[str]:
    try:
        names = os.listxattr(file)
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return []
        raise
    return [name.removeprefix(ATTRIBUTE_PREFIX) for name in names if name.startswith(ATTRIBUTE_PREFIX)]
