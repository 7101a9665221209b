"""Reads and changes the files of a mounted volume, for the host's content routes. Every call blocks."""

import binascii
import os
import shutil
import stat
from collections.abc import Callable

from . import mounts
from .errors import Code, InvalidRequest, RequestError, explaining
from .messages import Message

PAGE_BYTES = 1 << 20
ENTRY_BYTES = 256
"""About what one takes in a reply, besides its path and its target."""
PARENT_MODE = 0o777

Json = dict[str, object]


def perform(request: Message) -> Json:
    """Needs a thread of its own, whose root becomes the volume. So no link leads to the sandbox's other files."""
    root, path, action = (request.required(name, str) for name in ("root", "path", "action"))
    if action not in _ACTIONS:
        raise InvalidRequest(f"there is no action {action!r}")
    if not os.path.ismount(root := os.path.realpath(root)):
        raise RequestError(Code.ALREADY_EXISTS, "the sandbox has unmounted the volume")
    mounts.unshare(mounts.OWN_ROOT)
    os.chroot(root)
    os.chdir("/")
    with explaining(action.replace("_", " "), path):
        return _ACTIONS[action](path, request)


def _encoded(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def _described(path: str, *, follow: bool) -> Json:
    found = os.stat(path, follow_symlinks=follow)
    target = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ""
    numbers = ("mode", "uid", "gid", "size", "atime_ns", "mtime_ns", "ctime_ns")
    names = {"path": _encoded(os.fsencode(path)), "target": _encoded(os.fsencode(target))}
    return {name: getattr(found, f"st_{name}") for name in numbers} | names


def _status(path: str, request: Message) -> Json:
    try:
        return _described(path, follow=False)
    except NotADirectoryError:
        raise RequestError(Code.NOT_FOUND, f"there is no {path!r}") from None


def _list(path: str, request: Message) -> Json:
    """A page of the directory `folder`, whose name need not be text. The next starts after its last name."""
    folder, after = request.binary("folder"), request.binary("after")
    entries, room = list[Json](), PAGE_BYTES
    for name in sorted(name for name in os.listdir(folder) if name > after):
        if room < 0:
            return {"entries": entries, "more": True}
        try:
            entries.append(entry := _described(os.fsdecode(os.path.join(folder, name)), follow=False))
        except FileNotFoundError:
            continue
        room -= ENTRY_BYTES + len(f"{entry['path']}{entry['target']}")
    return {"entries": entries, "more": False}


def _read(path: str, request: Message) -> Json:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise InvalidRequest(f"{path!r} is not a regular file")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        file.seek(request.required("offset", int))
        return {"data": _encoded(file.read(request.required("length", int)))}


def _write(path: str, request: Message) -> Json:
    """One piece of a file, which has the name `draft` until its last."""
    draft, offset, target = request.required("draft", str), request.required("offset", int), os.path.realpath(path)
    if os.path.lexists(target) and (os.path.isdir(target) or not request.optional("force", bool)):
        raise RequestError(Code.ALREADY_EXISTS, f"{path!r} exists already")
    _ensure_parents(target, request)
    with open(os.open(draft, os.O_WRONLY | os.O_NOFOLLOW | (0 if offset else os.O_CREAT), 0o600), "wb") as file:
        file.seek(offset)
        file.write(request.binary("data"))
    if not request.optional("last", bool):
        return {}
    _set_attributes(draft, request)
    _flush(draft)
    os.rename(draft, target)
    _flush(os.path.dirname(target))
    return _described(path, follow=True)


def _make_directory(path: str, request: Message) -> Json:
    if not os.path.lexists(target := os.path.realpath(path)):
        _ensure_parents(target, request)
        os.mkdir(target)
        _set_attributes(target, request)
        _flush(target)
    elif not (os.path.isdir(target) and request.optional("force", bool)):
        raise RequestError(Code.ALREADY_EXISTS, f"{path!r} exists already")
    return _described(path, follow=True)


def _change(path: str, request: Message) -> Json:
    _set_attributes(path, request)
    _flush(path if os.path.isfile(path) or os.path.isdir(path) else "/")
    return _described(path, follow=True)


def _remove(path: str, request: Message) -> Json:
    (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
    _flush(os.path.dirname(path))
    return {}


def _ensure_parents(path: str, request: Message) -> None:
    parent = ""
    for name in path.split("/")[1:-1]:
        if request.optional("force", bool) and not os.path.lexists(parent := f"{parent}/{name}"):
            os.mkdir(parent)
            _set_attributes(parent, request)
            os.chmod(parent, PARENT_MODE)
    os.stat(f"{os.path.dirname(path)}/.")


def _set_attributes(path: str, request: Message) -> None:
    uid, gid, mode = (request.optional(name, int) for name in ("uid", "gid", "mode"))
    before = os.stat(path).st_mode  # chown clears the setuid bit
    os.chown(path, -1 if uid is None else uid, -1 if gid is None else gid)
    os.chmod(path, stat.S_IMODE(before) if mode is None else mode)


def _flush(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


_ACTIONS: dict[str, Callable[[str, Message], Json]] = {
    "find": _status,
    "list": _list,
    "read": _read,
    "write": _write,
    "make_directory": _make_directory,
    "change": _change,
    "remove": _remove,
}
