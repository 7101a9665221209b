"""Turns inotify's events, which cover one directory each, into the changes below a path. It blocks."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from . import inotify
from .errors import Code, InvalidRequest, RequestError

KINDS = {
    inotify.CREATE: "CREATE",
    inotify.MOVED_TO: "CREATE",
    inotify.MODIFY: "WRITE",
    inotify.ATTRIB: "CHMOD",
    inotify.DELETE: "REMOVE",
    inotify.DELETE_SELF: "REMOVE",
    inotify.MOVED_FROM: "RENAME",
    inotify.MOVE_SELF: "RENAME",
}
# On these, inotify misses every change that is made from elsewhere.
NETWORK_FILESYSTEMS = {"9p", "ceph", "cifs", "fuse", "nfs", "nfs4", "smb3", "virtiofs"}

_KIND_BITS = sum(KINDS)
_MASK = _KIND_BITS | inotify.ONLYDIR | inotify.EXCL_UNLINK


class Change(NamedTuple):
    kind: str
    name: str  # Relative to the watched path, which is itself ".".


class WatchedDirectory:
    def __init__(self, path: str, recursive: bool) -> None:
        self.path = path
        self._recursive = recursive
        self._prefixes: dict[int, str] = {}  # By watch: "" for the top, and the likes of "a/b/" below it.
        self.inotify = inotify.Inotify()

    def start(self, allow_network_mounts: bool) -> None:
        if not allow_network_mounts and (kind := _filesystem_type(self.path)) in NETWORK_FILESYSTEMS:
            raise InvalidRequest(f"{self.path!r} is on a network mount ({kind}); set allowNetworkMounts to watch it")
        self._add("")
        if self._recursive:
            self._add_tree("")

    def changes(self) -> Iterator[Change]:
        """What has happened since the last call."""
        moved: set[int] = set()
        for watch, mask, name in self.inotify.read():
            if mask & inotify.Q_OVERFLOW:
                raise RequestError(Code.DATA_LOSS, "files changed faster than envd could follow; watch again")
            if mask & inotify.IGNORED:
                self._prefixes.pop(watch, None)
            prefix, kind = self._prefixes.get(watch), KINDS.get(mask & _KIND_BITS)
            # What happens to a subdirectory itself is reported by its parent too.
            if prefix is None or kind is None or (prefix and not name):
                continue
            yield Change(kind, prefix + name or ".")
            if self._recursive and name and mask & inotify.ISDIR:
                below = f"{prefix}{name}/"
                if mask & inotify.CREATE:
                    yield from self._catch_up(below)
                elif mask & inotify.MOVED_TO:
                    self._add_tree(below)
                elif mask & inotify.MOVED_FROM:
                    moved |= self._forget_tree(below)
        # Only now, so that a directory which was merely renamed is never unwatched.
        for watch in moved - self._prefixes.keys():
            self.inotify.discard(watch)

    def _catch_up(self, prefix: str) -> Iterator[Change]:
        """Report what was put into a new directory before it could be watched."""
        for name, entry in self._descend(prefix):
            yield Change("CREATE", name)
            with suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False) and entry.stat().st_size:
                    yield Change("WRITE", name)

    def _add_tree(self, prefix: str) -> None:
        for _ in self._descend(prefix):
            pass

    def _forget_tree(self, prefix: str) -> set[int]:
        watches = {watch for watch, other in self._prefixes.items() if other.startswith(prefix)}
        for watch in watches:
            del self._prefixes[watch]
        return watches

    def _descend(self, top: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Watch each directory before reading it, so that no file can slip in between."""
        ahead = [top]
        while ahead:
            prefix = ahead.pop()
            with suppress(FileNotFoundError, NotADirectoryError):
                self._add(prefix)
                with os.scandir(os.path.join(self.path, prefix)) as entries:
                    for entry in entries:
                        yield prefix + entry.name, entry
                        if entry.is_dir(follow_symlinks=False):
                            ahead.append(f"{prefix}{entry.name}/")

    def _add(self, prefix: str) -> None:
        path, mask = (f"{self.path}/{prefix[:-1]}", _MASK | inotify.DONT_FOLLOW) if prefix else (self.path, _MASK)
        try:
            self._prefixes[self.inotify.add(path, mask)] = prefix
        except OSError as error:
            if error.errno == errno.ENOSPC:
                message = "too many directories are watched; raise fs.inotify.max_user_watches in the sandbox"
                raise RequestError(Code.RESOURCE_EXHAUSTED, message) from error
            raise


def _filesystem_type(path: str) -> str | None:
    """Without any subtype: `fuse` for `fuse.sshfs`."""
    number = os.stat(path).st_dev
    device = b"%d:%d" % (os.major(number), os.minor(number))
    with open("/proc/self/mountinfo", "rb") as mounts:
        for fields in map(bytes.split, mounts):
            if fields[2] == device:
                return fields[fields.index(b"-") + 1].partition(b".")[0].decode()
    return None
