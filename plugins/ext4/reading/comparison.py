"""Compares two filesystems at a cost that follows the blocks in which their disks differ.

Nothing is taken from sizes, times, bitmaps or link counts, which a guest's root can forge. What is read through an
inode depends only on the superblock, the place of the inode's table, the inode's bytes and the blocks that those lead
to. If none of them differs, it is the same file. The old filesystem's index gives the inodes for which one does, and
the directories above them. The two trees are then walked together, past all else.
"""

import stat
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from agentenv_host.plugin.errors import WorkloadError
from agentenv_plugins.ext4.reading.block_index import Index
from agentenv_plugins.ext4.reading.volume import (
    BLOCK_BYTES,
    MAX_PATH_BYTES,
    PIECE_BLOCKS,
    ROOT,
    Inode,
    Run,
    Volume,
    corrupt,
)

_Children = dict[bytes, tuple[int | None, int | None]]


class Pair(NamedTuple):
    """What is at one path in each filesystem."""

    path: bytes
    old: Inode | None
    new: Inode | None


class _Blocks:
    """A set of blocks, given as ranges of bytes."""

    def __init__(self, byte_ranges: Sequence[Sequence[int]]) -> None:
        self.ranges: list[range] = []
        for start, stop in sorted((start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)) for start, stop in byte_ranges):
            if self.ranges and start <= (last := self.ranges[-1]).stop:
                self.ranges[-1] = range(last.start, max(last.stop, stop))
            else:
                self.ranges.append(range(start, stop))

    def within(self, start: int, stop: int) -> Iterator[range]:
        at = bisect_right(self.ranges, start, key=lambda each: each.stop)
        while at < len(self.ranges) and (each := self.ranges[at]).start < stop:
            yield range(max(start, each.start), min(stop, each.stop))
            at += 1


class Comparison:
    def __init__(self, old: Volume, new: Volume, index: Index, byte_ranges: Sequence[Sequence[int]]) -> None:
        """Outside `byte_ranges` the two disks are the same."""
        self.old, self.new, self._index = old, new, index
        self._differing = _Blocks(byte_ranges)
        self._same_data: dict[tuple[int, int], bool] = {}
        self._blocks_left = old.layout.block_count + new.layout.block_count
        self._are_related = _share_their_inodes(old, new)
        self._touched = set(self._touched_inodes()) if self._are_related else set()
        self._touched_under = defaultdict[int, dict[bytes, int]](dict)
        """By directory, its children that are touched or have something under them that is."""
        pending = list(self._touched)
        for number in pending:
            for directory, name in index.names_of(number):
                if directory not in self._touched_under and directory not in self._touched:
                    pending.append(directory)
                self._touched_under[directory][name] = number

    def _touched_inodes(self) -> Iterator[int]:
        for blocks in self._differing.ranges:
            yield from self._index.owners(blocks)
        size, per_group = self.old.layout.inode_bytes, self.old.layout.inodes_per_group
        for group, table in enumerate(self.old.inode_tables()):
            for blocks in self._differing.within(table, table + -(-per_group * size // BLOCK_BYTES)):
                for first in blocks[::PIECE_BLOCKS]:
                    count = min(PIECE_BLOCKS, blocks.stop - first)
                    before, after = self.old.read_blocks(first, count), self.new.read_blocks(first, count)
                    number = 1 + group * per_group + (first - table) * BLOCK_BYTES // size
                    for at in range(0, len(before), size):
                        if before[at : at + size] != after[at : at + size]:
                            yield number + at // size

    def candidates(self, roots: Sequence[bytes]) -> Iterator[Pair]:
        """Every path at or under `roots` that may differ, a directory before what is in it. No link is followed."""
        tops, above = set(roots), {ancestor for root in roots for ancestor in _ancestors(root)}
        pending: list[tuple[bytes, bool, int | None, int | None]] = [(b"/", False, ROOT, ROOT)]
        entered = set[int]()
        while pending:
            path, is_wanted, old_number, new_number = pending.pop()
            is_wanted = is_wanted or path in tops
            if not (is_wanted or path in above) or self._is_untouched(old_number, new_number):
                continue
            if len(path) > MAX_PATH_BYTES:
                raise WorkloadError(f"it has a path of over {MAX_PATH_BYTES} bytes, which begins {path[:100]!r}")
            old = self.old.inode(old_number) if old_number else None
            new = self.new.inode(new_number) if new_number else None
            if is_wanted:
                yield Pair(path, old, new)
            if new and new.is_directory:
                if new.number in entered:
                    raise corrupt(f"the directory {path[:200]!r} has two names")
                entered.add(new.number)
            children = sorted(self._children(old, new).items(), reverse=True)
            pending += [(path.rstrip(b"/") + b"/" + name, is_wanted, *numbers) for name, numbers in children]

    def _is_untouched(self, old: int | None, new: int | None) -> bool:
        return self._are_related and old == new and old not in self._touched and old not in self._touched_under

    def _children(self, old: Inode | None, new: Inode | None) -> _Children:
        old, new = (inode if inode and inode.is_directory else None for inode in (old, new))
        if self._are_related and old and new and old.number == new.number:
            stretches = list(self._unlike(old, new))
            before = self.old.names(old, (at + n for at, _, _, count in stretches if at for n in range(count)))
            after = self.new.names(new, (at + n for _, at, _, count in stretches if at for n in range(count)))
            # Otherwise it may have a name twice, once in a block that was not read.
            if not any(self._index.may_have(old.number, name) for name in after.keys() - before.keys()):
                kept = self._touched_under.get(old.number, {})
                return {name: (number, number) for name, number in kept.items()} | _paired(before, after)
        return _paired(self.old.names(old) if old else {}, self.new.names(new) if new else {})

    def differs(self, old: Inode, new: Inode) -> bool:
        """In anything but times, link counts and what a directory holds."""
        if (old.mode, old.uid, old.gid, old.device) != (new.mode, new.uid, new.gid, new.device):
            return True
        if self.old.xattrs(old) != self.new.xattrs(new):
            return True
        if stat.S_ISLNK(old.mode):
            return self.old.target(old) != self.new.target(new)
        if not stat.S_ISREG(old.mode):
            return False
        if (numbers := (old.number, new.number)) not in self._same_data:
            self._same_data[numbers] = old.size == new.size and self._have_same_data(old, new)
        return not self._same_data[numbers]

    def _have_same_data(self, old: Inode, new: Inode) -> bool:
        def read(volume: Volume, at: int | None, skipped: int, count: int) -> bytes:
            return volume.read_blocks(at + skipped, count) if at else bytes(count * BLOCK_BYTES)

        for old_at, new_at, logical, total in self._unlike(old, new):
            for done in range(0, total, PIECE_BLOCKS):
                count, left_bytes = min(PIECE_BLOCKS, total - done), old.size - (logical + done) * BLOCK_BYTES
                self._blocks_left -= count
                if self._blocks_left < 0:
                    raise corrupt("its files have more blocks than the filesystem")
                if read(self.old, old_at, done, count)[:left_bytes] != read(self.new, new_at, done, count)[:left_bytes]:
                    return False
        return True

    def _unlike(self, old: Inode, new: Inode) -> Iterator[tuple[int | None, int | None, int, int]]:
        """Where two files may differ: the block on each disk or None for a hole, the block in the file, and a count."""
        edges = sorted({edge for run in (*old.runs, *new.runs) for edge in (run.logical, run.end)})
        for start, stop in pairwise(edges):
            old_at, new_at = _physical(old.runs, start), _physical(new.runs, start)
            if old_at != new_at:
                yield old_at, new_at, start, stop - start
            elif old_at:
                for blocks in self._differing.within(old_at, old_at + stop - start):
                    yield blocks.start, blocks.start, start + blocks.start - old_at, len(blocks)


def _share_their_inodes(old: Volume, new: Volume) -> bool:
    """Whether an inode's number leads to the same place in both. A filesystem that has only grown still does."""
    if new.layout.block_count < old.layout.block_count:
        return False
    fields, tables = ("inodes_per_group", "inode_bytes", "first_inode", "checksum_seed"), old.inode_tables()
    is_alike = all(getattr(old.layout, field) == getattr(new.layout, field) for field in fields)
    return is_alike and new.inode_tables()[: len(tables)] == tables


def _physical(runs: Sequence[Run], logical: int) -> int | None:
    at = bisect_right(runs, logical, key=lambda run: run.end)
    return runs[at].physical + logical - runs[at].logical if at < len(runs) and runs[at].logical <= logical else None


def _paired(before: dict[bytes, int], after: dict[bytes, int]) -> _Children:
    return {name: (before.get(name), after.get(name)) for name in before.keys() | after.keys()}


def _ancestors(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path
    yield b"/"
