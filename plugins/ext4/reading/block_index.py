"""An index of one filesystem, from blocks to inodes and from inodes to names. This is a stored format.

It is a header, three sorted tables and the names' bytes, so a lookup reads a few pages however many files there are.
"""

import struct
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from agentenv_plugins.ext4.reading.volume import BLOCK_BYTES, ROOT, Volume, corrupt, read_exactly

_MAGIC = b"agentenv.index.1"
_HEADER = struct.Struct("<16sQQ")  # the rows of extents, and of names
_EXTENT = struct.Struct("<QQI")  # first block, end, inode
_NAME = struct.Struct("<IIQB")  # inode, its directory, and its name's offset and length
_HASH = struct.Struct("<II")  # directory, and the CRC-32 of a name in it


def build(volume: Volume) -> Iterator[bytes]:
    """Reads every directory and inode, and no file's data."""
    extents, names, hashes, text = list[tuple[int, int, int]](), [], [], bytearray()
    pending, second_names, is_directory = [ROOT], list[int](), {ROOT: True}
    while pending:
        inode = volume.inode(number := pending.pop())
        is_directory[number] = inode.is_directory
        extents += [(run.physical, run.physical + run.length, number) for run in inode.runs]
        extents += [(block, block + 1, number) for block in inode.other_blocks]
        if not inode.is_directory:
            continue
        # From the highest, so that they are read in the order of the inode table.
        for name, child in sorted(volume.names(inode).items(), key=lambda item: -item[1]):
            names.append((child, number, len(text), len(name)))
            hashes.append((number, zlib.crc32(name)))
            text += name
            (second_names if child in is_directory else pending).append(child)
            is_directory.setdefault(child, False)
    if any(is_directory[number] for number in second_names):
        raise corrupt("a directory has two names")
    extents.sort()
    # Equal extended attributes share a block. Any other overlap would defeat the binary search.
    if any(one[:2] != other[:2] and one[1] > other[0] for one, other in pairwise(extents)):
        raise corrupt("two files have the same block")

    yield _HEADER.pack(_MAGIC, len(extents), len(names))
    for layout, rows in ((_EXTENT, extents), (_NAME, sorted(names)), (_HASH, sorted(hashes))):
        yield b"".join(layout.pack(*row) for row in rows)
    yield bytes(text)


class _Pages:
    def __init__(self, fd: int) -> None:
        self._page = cache(lambda number: read_exactly(fd, number * BLOCK_BYTES, BLOCK_BYTES))

    def read(self, offset: int, length: int) -> bytes:
        """Of at most a page's length."""
        number, within = divmod(offset, BLOCK_BYTES)
        data = self._page(number)[within : within + length]
        return data if len(data) == length else data + self._page(number + 1)[: length - len(data)]


class _Table:
    def __init__(self, pages: _Pages, layout: struct.Struct, offset: int, count: int) -> None:
        self._pages, self._layout, self._offset, self._count = pages, layout, offset, count
        self.end = offset + count * layout.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> tuple[int, ...]:
        return self._layout.unpack(self._pages.read(self._offset + row * self._layout.size, self._layout.size))

    def rows(self, first: int, key_below: int) -> Iterator[tuple[int, ...]]:
        while first < self._count and (row := self[first])[0] < key_below:
            yield row
            first += 1


class Index:
    """`fd` has what `build` gave, padded to whole blocks."""

    def __init__(self, fd: int) -> None:
        self._pages = _Pages(fd)
        magic, extent_count, name_count = _HEADER.unpack(self._pages.read(0, _HEADER.size))
        if magic != _MAGIC:
            raise OSError("the index has another format")
        self._extents = _Table(self._pages, _EXTENT, _HEADER.size, extent_count)
        self._names = _Table(self._pages, _NAME, self._extents.end, name_count)
        self._hashes = _Table(self._pages, _HASH, self._names.end, name_count)

    def owners(self, blocks: range) -> Iterator[int]:
        first = bisect_right(self._extents, blocks.start, key=lambda row: row[1])
        return (number for _, _, number in self._extents.rows(first, blocks.stop))

    def names_of(self, number: int) -> Iterator[tuple[int, bytes]]:
        """Each with its directory."""
        for _, directory, offset, length in self._names.rows(bisect_left(self._names, (number,)), number + 1):
            yield directory, self._pages.read(self._hashes.end + offset, length)

    def may_have(self, directory: int, name: bytes) -> bool:
        row = bisect_left(self._hashes, wanted := (directory, zlib.crc32(name)))
        return row < len(self._hashes) and self._hashes[row] == wanted
