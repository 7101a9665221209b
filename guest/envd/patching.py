"""Puts another sandbox's files on this one's root disk, by steps that the host sends. Every call blocks.

The steps make links that lead anywhere. So none is ever followed, and a file is replaced rather than written to.
"""

import base64
import errno
import os
import stat
from collections.abc import Iterable, Sequence
from typing import Any

from .errors import InvalidRequest, explaining

Step = dict[str, Any]


def resolve(paths: Iterable[str]) -> list[str]:
    """Each without the links on the way to it, in base64. A link at its end is followed if it leads to a folder."""
    found = []
    for path in paths:
        if not os.path.isdir(real := os.path.realpath(path)):
            real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        nearest = real
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        if os.lstat(nearest).st_dev != os.lstat("/").st_dev:
            raise InvalidRequest(f"{path!r} is not on the root disk")
        found.append(base64.b64encode(os.fsencode(real)).decode())
    return found


def apply(steps: Sequence[Step]) -> None:
    root_device, last_folder = os.lstat("/").st_dev, None
    for step in steps:
        path, action = _bytes(step, "path"), step["action"]
        with explaining(action, path.decode(errors="replace")):
            # A step can change only what is in its folder, so that need not be looked at again for the next.
            if (folder := os.path.dirname(path)) != last_folder:
                last_folder = folder if _enter(folder, root_device, make=action != "remove") else None
            status = _status(path) if last_folder else None
            # What lies under another mount could not be seen here anyway.
            if last_folder and (not status or status.st_dev == root_device):
                _ACTIONS[action](path, status, step)


def _enter(folder: bytes, root_device: int, *, make: bool) -> bool:
    """Whether it is on the root disk. Raises unless each part of the path is a real directory."""
    path = b""
    for name in filter(None, folder.split(b"/")):
        path += b"/" + name
        if not (status := _status(path)):
            if not make:
                return False
            os.mkdir(path)
        elif status.st_dev != root_device:
            return False
        elif not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    return True


def _remove(path: bytes, status: os.stat_result | None, _: Step) -> None:
    """A directory may still have what this guest put there as it started. A mount in it makes this fail."""
    doomed = [(path, status)] if status else []
    for each, its_status in doomed:
        if stat.S_ISDIR(its_status.st_mode) and its_status.st_dev == doomed[0][1].st_dev:
            doomed += [(child := os.path.join(each, name), os.lstat(child)) for name in os.listdir(each)]
    for each, its_status in reversed(doomed):
        (os.rmdir if stat.S_ISDIR(its_status.st_mode) else os.unlink)(each)


def _make(path: bytes, status: os.stat_result | None, step: Step) -> None:
    kind = stat.S_IFMT(step["mode"])
    if kind == stat.S_IFDIR and status and stat.S_ISDIR(status.st_mode):
        return
    _remove(path, status, step)
    if kind == stat.S_IFDIR:
        os.mkdir(path, 0o700)
    elif kind == stat.S_IFLNK:
        os.symlink(_bytes(step, "data"), path)
    else:
        os.mknod(path, kind | 0o600, step.get("device", 0))


def _link(path: bytes, status: os.stat_result | None, step: Step) -> None:
    first = _bytes(step, "data")
    if not _enter(os.path.dirname(first), os.lstat("/").st_dev, make=False):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
    _remove(path, status, step)
    os.link(first, path, follow_symlinks=False)


def _write(path: bytes, status: os.stat_result | None, step: Step) -> None:
    if not (status and stat.S_ISREG(status.st_mode)):
        raise OSError(errno.EINVAL, "Not a regular file")
    with open(path, "r+b") as file:
        file.seek(step.get("offset", 0))
        file.write(_bytes(step, "data"))


def _finish(path: bytes, status: os.stat_result | None, step: Step) -> None:
    """In this order, since a new size or owner clears the setuid bit and the capabilities."""
    if status and stat.S_ISREG(status.st_mode):
        os.truncate(path, step.get("size", 0))
    os.lchown(path, step.get("uid", 0), step.get("gid", 0))
    for inherited in os.listxattr(path, follow_symlinks=False):
        os.removexattr(path, inherited, follow_symlinks=False)
    if status and not stat.S_ISLNK(status.st_mode):
        os.chmod(path, stat.S_IMODE(step["mode"]))
    for name, value in step.get("xattrs", ()):
        os.setxattr(path, base64.urlsafe_b64decode(name), base64.urlsafe_b64decode(value), follow_symlinks=False)
    os.utime(path, ns=(step.get("mtime_ns", 0),) * 2, follow_symlinks=False)


_ACTIONS = {"remove": _remove, "make": _make, "link": _link, "write": _write, "finish": _finish}


def _status(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


def _bytes(step: Step, field: str) -> bytes:
    return base64.urlsafe_b64decode(step.get(field, ""))
