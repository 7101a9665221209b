"""Paths in one filesystem. As in a chroot, no link can lead out of it."""

import stat
from typing import NamedTuple

from agentenv_host.plugin.errors import InvalidError, NotFoundError
from agentenv_plugins.ext4.reading.volume import ROOT, Inode, Volume

MAX_SYMLINK_HOPS = 40  # as in Linux


class Place(NamedTuple):
    path: bytes
    """Without the links on the way to it."""
    inode: Inode | None


class Tree:
    def __init__(self, volume: Volume) -> None:
        self.volume = volume
        self._listings: dict[int, dict[bytes, int]] = {}

    def resolve(self, path: bytes, *, follow: bool) -> Place:
        """`follow` is about a link at its end. A link that is part of a loop counts as missing."""
        trail, pending, hops = [Place(b"", self.volume.inode(ROOT))], path.split(b"/")[::-1], 0
        while pending:
            if (name := pending.pop()) == b"..":
                trail = trail[:-1] or trail
            elif name not in (b"", b"."):
                inode = self._child(trail[-1].inode, name)
                if not (inode and stat.S_ISLNK(inode.mode) and (pending or follow)):
                    trail.append(Place(trail[-1].path + b"/" + name, inode))
                elif (hops := hops + 1) > MAX_SYMLINK_HOPS:
                    return Place(path, None)
                else:
                    pending += (target := self.volume.target(inode)).split(b"/")[::-1]
                    trail = trail[:1] if target.startswith(b"/") else trail
        return Place(trail[-1].path or b"/", trail[-1].inode)

    def find(self, path: bytes, *, follow: bool) -> tuple[bytes, Inode]:
        resolved, inode = self.resolve(path, follow=follow)
        if not inode:
            raise NotFoundError(f"its root disk has no {shown(path)}")
        return resolved, inode

    def regular_file(self, path: bytes) -> Inode:
        _, inode = self.find(path, follow=True)
        if not stat.S_ISREG(inode.mode):
            raise InvalidError(f"{shown(path)} is not a regular file")
        return inode

    def _child(self, directory: Inode | None, name: bytes) -> Inode | None:
        if not (directory and directory.is_directory):
            return None
        if directory.number not in self._listings:
            self._listings[directory.number] = self.volume.names(directory)
        number = self._listings[directory.number].get(name)
        return self.volume.inode(number) if number else None


def shown(path: bytes) -> str:
    return repr(path[:200].decode(errors="replace"))
