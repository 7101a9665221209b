"""The digests by which ranges of a layer blob are checked. This is a stored format. Readers raise ValueError.

The last member of a blob's tar lists the SHA-256 of each chunk of its LSMT file. An image's manifest carries the blob's
*index digest*, `1:<bytes of the tail>:sha256:<hex>`. That covers the blob's head and tail, which hold every header and
index, and the list. The list is inside the blob so that no copy of an image, and no registry's collector, loses it.
"""

import hashlib
import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass

from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES

HEAD_BYTES = 8192
"""Enough for the tar's headers, the ZFile's header and its first block."""
MAX_TAIL_BYTES = 320 << 20
"""Enough for the largest index, table of blocks and list that we read."""
_MEMBER = "agentenv.chunk-digests.1"
_DIGEST_BYTES = 32
_TAR_END = bytes(2 * tarfile.BLOCKSIZE)
_INDEX_DIGEST = re.compile(r"1:([0-9]{1,12}):sha256:([0-9a-f]{64})")

Read = Callable[[int, int], bytes]
"""Takes an offset and a length."""
SharedTail = Callable[[bytes], bytes | None]
"""Takes a blob's head, and gives its tail if that can be had through other nodes."""


@dataclass(frozen=True)
class ChunkDigests:
    index_digest: str | None
    """Which vouched for the list. Without one, the list is only the word of the server that has the blob."""
    listed: bytes

    def check(self, number: int, chunk: bytes) -> None:
        if digest_of(chunk) != self.listed[number * _DIGEST_BYTES : (number + 1) * _DIGEST_BYTES]:
            raise ValueError("it has the wrong digest")


def digest_of(chunk: bytes) -> bytes:
    return hashlib.sha256(chunk).digest()


def encode_list(listed: bytes) -> bytes:
    """The tar's last member, and its end."""
    member = tarfile.TarInfo(_MEMBER)
    member.size = len(listed)
    return member.tobuf(tarfile.USTAR_FORMAT) + listed + bytes(-len(listed) % tarfile.BLOCKSIZE) + _TAR_END


def encoded_list_bytes(lsmt_bytes: int) -> int:
    length = _list_bytes(lsmt_bytes)
    return tarfile.BLOCKSIZE + length + -length % tarfile.BLOCKSIZE + len(_TAR_END)


def find_list(packed: Read, size: int, lsmt_bytes: int) -> bytes | None:
    length = min(encoded_list_bytes(lsmt_bytes), size)
    encoded = packed(size - length, length)
    listed = encoded[tarfile.BLOCKSIZE :][: _list_bytes(lsmt_bytes)]
    return listed if encoded.startswith(f"{_MEMBER}\0".encode()) else None


def make_index_digest(packed: Read, size: int, index_start: int) -> str:
    """`index_start` is where in the blob the block with the start of the LSMT index is."""
    tail_bytes = size - index_start if index_start > HEAD_BYTES else size  # a small blob then takes one request
    return f"1:{tail_bytes}:sha256:{_digest_of_ends(*_ends(packed, size, tail_bytes))}"


def tail_bytes_of(index_digest: str, size: int) -> int:
    if not (fields := _INDEX_DIGEST.fullmatch(index_digest)):
        raise ValueError(f"its index digest, {index_digest[:100]!r}, is malformed or from a newer version")
    if not 0 < (tail_bytes := int(fields[1])) <= min(size, MAX_TAIL_BYTES):
        raise ValueError(f"its index digest claims a tail of {tail_bytes} bytes")
    return tail_bytes


def check_ends(head: bytes, tail: bytes, index_digest: str) -> None:
    if _digest_of_ends(head, tail) != index_digest.rpartition(":")[2]:
        raise ValueError("its indexes have the wrong digest")


def checked_ends(packed: Read, size: int, index_digest: str, shared_tail: SharedTail | None = None) -> Read:
    """Reads the blob's head and tail, and checks them. The result reads from those alone."""
    tail_bytes = tail_bytes_of(index_digest, size)
    head, tail = _ends(packed, size, tail_bytes, shared_tail)
    check_ends(head, tail, index_digest)

    def read(offset: int, length: int) -> bytes:
        part, start = (tail, offset - (size - tail_bytes)) if offset >= size - tail_bytes else (head, offset)
        if start < 0 or start + length > len(part):
            raise ValueError("its index digest does not cover all of its indexes")
        return part[start : start + length]

    return read


def _ends(packed: Read, size: int, tail_bytes: int, shared_tail: SharedTail | None = None) -> tuple[bytes, bytes]:
    head_bytes = min(HEAD_BYTES, size - tail_bytes)
    head = packed(0, head_bytes) if head_bytes else b""
    return head, (shared_tail and shared_tail(head)) or packed(size - tail_bytes, tail_bytes)


def _digest_of_ends(head: bytes, tail: bytes) -> str:
    digest = hashlib.sha256(head)
    digest.update(tail)
    return digest.hexdigest()


def _list_bytes(lsmt_bytes: int) -> int:
    return -(-lsmt_bytes // CHUNK_BYTES) * _DIGEST_BYTES
