"""What a mount would replay from ext4's journal, whose format is jbd2's. All its numbers are big-endian.

A captured filesystem is still mounted. What it committed after its last sync may be only in the journal, or only
partly in place.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import google_crc32c

from agentenv_plugins.ext4.reading.volume import BLOCK_BYTES, Volume, corrupt

_MAGIC = bytes.fromhex("c03b3998")
_DESCRIPTOR, _COMMIT, _SUPERBLOCK_V2, _REVOKE = 1, 2, 4, 5
_HAS_REVOKE, _HAS_64_BITS, _HAS_CHECKSUMS = 0x1, 0x2, 0x10
_ESCAPED, _SAME_UUID, _LAST_TAG = 0x1, 0x2, 0x8
_HEADER = struct.Struct(">4sII")
# After the header: block size, blocks, first block of the log, first transaction, its block, features, uuid.
_SUPERBLOCK = struct.Struct(">12x5I8xI4x16s")
_SEQUENCE_AT, _SUPERBLOCK_CHECKSUM_AT, _SUPERBLOCK_BYTES = 24, 252, 1024
_COMMIT_CHECKSUM_AT, _TAIL_AT = 16, BLOCK_BYTES - 4
_MASK = (1 << 32) - 1


class _Logged(NamedTuple):
    """A copy of one of the filesystem's blocks."""

    position: int
    sequence: int
    is_escaped: bool
    checksum: int


def needs_replay(volume: Volume) -> bool:
    return bool(volume.layout.journal_inode and Journal(volume).start)


class Journal:
    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._runs = volume.inode(volume.layout.journal_inode).runs
        self._superblock = self._read(0)
        fields = _SUPERBLOCK.unpack_from(self._superblock)
        block_bytes, self._end, self._first, self._sequence, self.start, features, self._uuid = fields
        if _HEADER.unpack_from(self._superblock)[:2] != (_MAGIC, _SUPERBLOCK_V2) or block_bytes != BLOCK_BYTES:
            raise corrupt("its journal has no superblock")
        if self.start and features & ~(_HAS_REVOKE | _HAS_64_BITS | _HAS_CHECKSUMS):
            raise corrupt(f"its journal has the unsupported features {features:#x}")
        if self.start and not 0 < self._first <= self.start < self._end:
            raise corrupt("its journal starts outside itself")
        self._is_wide, self._has_checksums = bool(features & _HAS_64_BITS), bool(features & _HAS_CHECKSUMS)

    def replayed_blocks(self) -> Iterator[tuple[int, bytes]]:
        """Each that a replay writes, with its number. The last marks the journal as empty."""
        committed, next_sequence = self._scan()
        for number, logged in committed.items():
            data, seed = self._read(logged.position), self._uuid + logged.sequence.to_bytes(4)
            if number >= self._volume.disk_bytes // BLOCK_BYTES:
                raise corrupt("its journal has a block that is outside the disk")
            if self._has_checksums and _checksum(seed + data) != logged.checksum:
                raise corrupt("a block in its journal has the wrong checksum")
            yield number, _MAGIC + data[4:] if logged.is_escaped else data

        emptied = bytearray(self._superblock)
        struct.pack_into(">II", emptied, _SEQUENCE_AT, (next_sequence + 1) & _MASK, 0)
        if self._has_checksums:
            checksum = _checksum(_blanked(bytes(emptied[:_SUPERBLOCK_BYTES]), _SUPERBLOCK_CHECKSUM_AT))
            struct.pack_into(">I", emptied, _SUPERBLOCK_CHECKSUM_AT, checksum)
        yield self._physical(0), bytes(emptied)

    def _scan(self) -> tuple[dict[int, _Logged], int]:
        """The log ends at the first block that does not continue it. A transaction counts once it is committed."""
        committed, pending, revoked = dict[int, _Logged](), dict[int, _Logged](), set[int]()
        sequence, length, passed = self._sequence, self._end - self._first, 0

        def position() -> int:
            return int(self._first + (self.start - self._first + passed) % length)

        while passed < length:
            magic, kind, its_sequence = _HEADER.unpack_from(block := self._read(position()))
            if (magic, its_sequence) != (_MAGIC, sequence) or not self._is_whole(block, kind):
                break
            if kind == _DESCRIPTOR:
                for number, flags, checksum in self._tags(block):
                    passed += 1
                    pending[number] = _Logged(position(), sequence, bool(flags & _ESCAPED), checksum)
            elif kind == _REVOKE:
                revoked.update(self._revoked(block))
            elif kind == _COMMIT:
                committed |= pending
                for number in revoked:
                    committed.pop(number, None)
                pending, revoked, sequence = {}, set(), (sequence + 1) & _MASK
            else:
                break
            passed += 1
        return committed, sequence

    def _is_whole(self, block: bytes, kind: int) -> bool:
        at = _COMMIT_CHECKSUM_AT if kind == _COMMIT else _TAIL_AT
        stored = int.from_bytes(block[at : at + 4])
        return not self._has_checksums or _checksum(self._uuid + _blanked(block, at)) == stored

    def _tags(self, block: bytes) -> Iterator[tuple[int, int, int]]:
        """The number, flags and checksum of each block that follows a descriptor."""
        size, end = (16, _TAIL_AT) if self._has_checksums else (12 if self._is_wide else 8, BLOCK_BYTES)
        at, flags = _HEADER.size, 0
        while at + size <= end and not flags & _LAST_TAG:
            low, flags, high, checksum = struct.unpack(">4I", block[at : at + size].ljust(16, b"\0"))
            yield (high << 32 if self._is_wide else 0) | low, flags, checksum
            at += size if flags & _SAME_UUID else size + len(self._uuid)

    def _revoked(self, block: bytes) -> list[int]:
        size, end = 8 if self._is_wide else 4, int.from_bytes(block[_HEADER.size : _HEADER.size + 4])
        if end > BLOCK_BYTES:
            raise corrupt("its journal has a list of revoked blocks that is too long")
        return [int.from_bytes(block[at : at + size]) for at in range(_HEADER.size + 4, end - size + 1, size)]

    def _read(self, position: int) -> bytes:
        return self._volume.read_blocks(self._physical(position))

    def _physical(self, position: int) -> int:
        index = bisect_right(self._runs, position, key=lambda run: run.end)
        if index == len(self._runs) or (run := self._runs[index]).logical > position:
            raise corrupt("its journal lacks a block")
        return run.physical + position - run.logical


def _blanked(block: bytes, checksum_at: int) -> bytes:
    return block[:checksum_at] + bytes(4) + block[checksum_at + 4 :]


def _checksum(data: bytes) -> int:
    """CRC-32C without its final inversion."""
    return int(google_crc32c.value(data)) ^ _MASK
