"""COPY, ADD and WORKDIR, by Docker's rules."""

import errno
import glob
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from ..accounts import find_account

BUSYBOX = "/.agentenv/bin/busybox"
_NOT_THE_IMAGES = ("lost+found", ".agentenv")
_COMPRESSIONS = {b"\x1f\x8b": "-z", b"BZh": "-j", b"\xfd7zXZ\0": "-J"}
_ZSTD = b"\x28\xb5\x2f\xfd"

Owner = tuple[int, int]


def make_folder(path: str, user: str) -> None:
    account = find_account(user)
    _make_folders(path, (account.uid, account.gid))


def copy(
    *, root: str, patterns: list[str], destination: str, user: str, owner: str | None, mode: int | None, unpack: bool
) -> None:
    """From the tree at `root`. A relative destination starts at `user`'s home. No `owner` keeps each file's own."""
    into_folder = destination.endswith(("/", "/.")) or destination == "."
    destination = find_account(user).resolve(destination)
    account = find_account(owner) if owner else None
    copier = _Copier(root, (account.uid, account.gid) if account else None, mode)
    matches = _find(root, patterns)
    for name, source in matches:
        if stat.S_ISDIR(os.lstat(source).st_mode):
            copier.merge(source, destination, keep_attributes=os.path.isdir(destination))
        elif unpack and os.path.isfile(source) and _tar("-t", source).stdout:
            _make_folders(destination, copier.owner)
            if (done := _tar("-x", source, "-C", destination, "--numeric-owner")).returncode:
                raise OSError(errno.EIO, done.stderr.decode(errors="replace").strip(), name)
        elif into_folder or len(matches) > 1 or os.path.isdir(destination):
            copier.copy(source, f"{destination}/{name}")
        else:
            copier.copy(source, destination)


def _find(root: str, patterns: list[str]) -> list[tuple[str, str]]:
    """The name and the place of each match. Links are followed within `root`, and kept if they lead nowhere."""
    found = []
    with _rooted_at(root):
        for pattern in patterns:
            if not (matches := sorted(glob.glob(f"/{pattern.lstrip('/')}", include_hidden=True))):
                raise OSError(errno.ENOENT, "there is nothing to copy", pattern)
            for match in matches:
                folder, name = os.path.split(match)
                place = os.path.realpath(match) if os.path.exists(match) else f"{os.path.realpath(folder)}/{name}"
                found.append((name, root + place.rstrip("/")))
    return found


@contextmanager
def _rooted_at(root: str) -> Iterator[None]:
    real_root = os.open("/", os.O_RDONLY)
    os.chroot(root)
    try:
        yield
    finally:
        os.fchdir(real_root)
        os.chroot(".")
        os.close(real_root)


class _Copier:
    def __init__(self, root: str, owner: Owner | None, mode: int | None) -> None:
        self._root = root
        self.owner = owner
        self._mode = mode
        self._first_names: dict[int, str] = {}

    def merge(self, source: str, target: str, *, keep_attributes: bool) -> None:
        _make_folders(target, self.owner)
        for name in sorted(os.listdir(source)):
            if not (source == self._root and name in _NOT_THE_IMAGES):
                self.copy(f"{source}/{name}", f"{target}/{name}")
        if not keep_attributes:
            self._copy_attributes(source, target)

    def copy(self, source: str, target: str) -> None:
        status = os.lstat(source)
        if stat.S_ISDIR(status.st_mode):
            if os.path.lexists(target) and not os.path.isdir(target):
                os.unlink(target)
            self.merge(source, target, keep_attributes=os.path.islink(target))  # such as /lib
            return
        _make_folders(os.path.dirname(target), self.owner)
        if os.path.lexists(target):
            os.unlink(target)  # fails for a folder, as in Docker
        if status.st_nlink > 1 and (first := self._first_names.setdefault(status.st_ino, target)) != target:
            os.link(first, target, follow_symlinks=False)
            return
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            shutil.copyfile(source, target, follow_symlinks=False)
        else:
            os.mknod(target, status.st_mode, status.st_rdev)
        self._copy_attributes(source, target)

    def _copy_attributes(self, source: str, target: str) -> None:
        status = os.lstat(source)
        os.lchown(target, *(self.owner or (status.st_uid, status.st_gid)))  # first: it clears setuid and capabilities
        shutil.copystat(source, target, follow_symlinks=False)
        if self._mode is not None and not stat.S_ISLNK(status.st_mode):
            os.chmod(target, self._mode)


def _make_folders(path: str, owner: Owner | None) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path), owner)
        os.makedirs(path, exist_ok=True)  # a path that ends in .. is there by now
        os.chown(path, *(owner or (0, 0)))


def _tar(action: str, archive: str, *options: str) -> subprocess.CompletedProcess[bytes]:
    with open(archive, "rb") as file:
        start = file.read(8)
    if start.startswith(_ZSTD):
        raise OSError(errno.ENOTSUP, "ADD cannot unpack zstd; use COPY", os.path.basename(archive))
    flags = [flag for magic, flag in _COMPRESSIONS.items() if start.startswith(magic)]
    return subprocess.run([BUSYBOX, "tar", action, *flags, "-f", archive, *options], capture_output=True)
