"""What the reader answers: the records of `agentenv_host.plugin.filesystem_reader`, as dictionaries."""

import stat
from collections.abc import Iterator, Sequence

from agentenv_plugins.ext4.reading.comparison import Comparison, Pair
from agentenv_plugins.ext4.reading.tree import Tree
from agentenv_plugins.ext4.reading.volume import Inode, Volume

MAX_QUOTED_BYTES = 512 << 10
"""Enough for a bundle of certificate authorities. Two such files fit in a line of the answer."""

Record = dict[str, object]


def entries(volume: Volume, path: bytes) -> Iterator[Record]:
    path, inode = Tree(volume).find(path, follow=False)
    if not inode.is_directory:
        yield entry_of(volume, path, inode)
        return
    for name, number in sorted(volume.names(inode).items()):
        yield entry_of(volume, path.rstrip(b"/") + b"/" + name, volume.inode(number))


def changes(comparison: Comparison, root: bytes, watched: Sequence[bytes]) -> Iterator[Record]:
    """Links in `root` and `watched` mean what they do in the old filesystem, where the guest had no say."""
    tree = Tree(comparison.old)
    watched_as = {tree.resolve(path, follow=follow).path: path for follow in (True, False) for path in watched}
    roots = [tree.resolve(root, follow=follow).path for follow in (False, True)]
    for path, old, new in comparison.candidates(roots):
        if old and new and not comparison.differs(old, new):
            continue
        record: Record = {"path": path, "kind": "modified" if old and new else "added" if new else "deleted"}
        if name := watched_as.get(path) or watched_as.get(path.rpartition(b"/")[0] + b"/*"):
            record["watched"] = name
            limit = MAX_QUOTED_BYTES if path in watched_as else 0  # a directory may have any number of entries
            record["old"] = old and _quoted(comparison.old, path, old, limit)
            record["new"] = new and _quoted(comparison.new, path, new, limit)
        yield record


def patch(comparison: Comparison, roots: Sequence[bytes]) -> Iterator[Record]:
    """A file that differs at all is made anew, so that nothing is written through a link of either kind."""
    volume, pairs = comparison.new, list(comparison.candidates(roots))
    differing = {pair.path for pair in pairs if _must_be_made(comparison, pair)}
    # All of a file's names are made together, or they would no longer be one file.
    remade = {new.number for path, _, new in pairs if new and path in differing}
    kept = [(path, new) for path, _, new in pairs if new and new.number in remade]

    for path, old, new in reversed(pairs):
        if old and not new:
            yield {"action": "remove", "path": path}
    first_names: dict[int, bytes] = {}
    for path, inode in kept:
        if (first := first_names.setdefault(inode.number, path)) != path:
            yield {"action": "link", "path": path, "data": first}
            continue
        target = volume.target(inode) if stat.S_ISLNK(inode.mode) else b""
        yield {"action": "make", "path": path, "mode": inode.mode, "device": inode.device, "data": target}
        if stat.S_ISREG(inode.mode):
            for offset, piece in volume.pieces(inode, 0, inode.size):
                yield {"action": "write", "path": path, "offset": offset, "data": piece}
    # Last, since making a file changes its directory's time.
    for path, inode in reversed(kept):
        if first_names[inode.number] == path:
            yield {"action": "finish", "path": path, "xattrs": volume.xattrs(inode)} | _status(inode)


def _must_be_made(comparison: Comparison, pair: Pair) -> bool:
    _, old, new = pair
    if not (old and new):
        return bool(new)
    are_other_links = not new.is_directory and (old.links != new.links or (new.links > 1 and old.number != new.number))
    return old.mtime_ns != new.mtime_ns or are_other_links or comparison.differs(old, new)


def _status(inode: Inode) -> Record:
    return {"mode": inode.mode, "uid": inode.uid, "gid": inode.gid, "size": inode.size, "mtime_ns": inode.mtime_ns}


def entry_of(volume: Volume, path: bytes, inode: Inode) -> Record:
    return {"path": path, "target": volume.target(inode) if stat.S_ISLNK(inode.mode) else b""} | _status(inode)


def _quoted(volume: Volume, path: bytes, inode: Inode, max_bytes: int) -> Record:
    is_short = stat.S_ISREG(inode.mode) and inode.size <= max_bytes
    content = volume.read(inode, 0, inode.size) if is_short else None
    return entry_of(volume, path, inode) | {"content": content, "xattrs": volume.xattrs(inode)}
