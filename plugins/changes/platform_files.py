"""Tells what envd and the network extensions write as a guest starts from what the rollout wrote. No I/O.

A change is theirs only if it has just the content and the attributes that they give it. Leaving these paths out by
name would give a rollout places to hide things, and some of them are run by every shell.
"""

import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from agentenv_host.plugin.disks import PlatformFile
from agentenv_host.plugin.filesystem_reader import Change, Entry
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.network import GATEWAY_ADDRESS, GUEST_ADDRESS

_ID = rb"[a-z0-9]{20}"
_PROFILE = b'if [ -n "${AGENTENV_PATH-}" ]; then PATH=$AGENTENV_PATH; unset AGENTENV_PATH; fi\n'
_FILES = {
    b"/etc/hostname": (0o644, _ID + b"\n"),
    b"/etc/resolv.conf": (0o644, re.escape(f"nameserver {GATEWAY_ADDRESS}\n".encode())),
    b"/etc/profile.d/00-agentenv.sh": (0o644, re.escape(_PROFILE)),
    b"/.dockerenv": (0o755, b""),
}
"""The permissions of a new one, and the pattern of its content."""
_HOSTS, _MTAB, _MODULES = b"/etc/hosts", b"/etc/mtab", b"/lib/modules/*"
_HOSTS_LINE = re.compile(
    rb"(127\.0\.0\.1 localhost|::1 localhost ip6-localhost ip6-loopback|fe00:: ip6-localnet|ff00:: ip6-mcastprefix"
    rb"|ff02::1 ip6-allnodes|ff02::2 ip6-allrouters|%b %b) # set by envd" % (re.escape(GUEST_ADDRESS.encode()), _ID)
)
_MOUNT_POINTS = b"/.agentenv", b"/dev", b"/proc", b"/run", b"/sys"


def watched_paths(manifest: Manifest, files: Sequence[PlatformFile]) -> list[bytes]:
    """Those whose changes `is_the_platforms` has to see in full."""
    others = {*_folders(manifest, files), *(file.path for file in files)}
    return [*_FILES, _HOSTS, _MTAB, _MODULES, *_MOUNT_POINTS, *sorted(others)]


def _folders(manifest: Manifest, files: Sequence[PlatformFile]) -> Iterator[bytes]:
    named = manifest.defaults.workdir or "/", *manifest.defaults.image.volumes, *(d.mount_path for d in manifest.drives)
    made = (posixpath.dirname(file.path).decode() for file in files if not file.is_appended)
    for path in map(PurePosixPath, ("/etc", "/tmp", "/lib/modules", *named, *made)):
        yield from (str(each).encode() for each in (path, *path.parents) if each.is_absolute())


def is_the_platforms(change: Change, files: Sequence[PlatformFile]) -> bool:
    old, new = change.old, change.new
    if not (change.watched and new):
        return False
    if change.watched == _HOSTS:
        before = b"" if not old or stat.S_ISLNK(old.mode) else old.content
        is_alike = before is not None and new.content is not None and _own_lines(before) == _own_lines(new.content)
        return is_alike and _is_written(old, new, 0o644)
    if change.watched in _FILES:
        permissions, pattern = _FILES[change.watched]
        return (
            new.content is not None and bool(re.fullmatch(pattern, new.content)) and _is_written(old, new, permissions)
        )
    if candidates := [file for file in files if file.path == change.watched]:
        return any(_has_content_of(file, old, new) for file in candidates) and _is_written(old, new, 0o644)
    if change.watched == _MTAB:
        return new.target == b"/proc/mounts"
    if change.watched == _MODULES:
        return not old and new.target == b"/.agentenv/lib/modules/" + change.path.rpartition(b"/")[2]
    is_made = not old or (change.watched in _MOUNT_POINTS and not stat.S_ISDIR(old.mode))
    return is_made and _attributes(new) == (stat.S_IFDIR | (0o1777 if change.watched == b"/tmp" else 0o755), 0, 0, ())


def _has_content_of(file: PlatformFile, old: Entry | None, new: Entry) -> bool:
    if not file.is_appended:
        return new.content == file.content
    if not old or old.content is None or new.content is None:
        return False
    count = (len(new.content) - len(old.content)) // len(file.content)  # links may lead to it by several paths
    return count > 0 and new.content == old.content + count * file.content


def _is_written(old: Entry | None, new: Entry, permissions: int) -> bool:
    """In place, or else as a new file."""
    return _attributes(new) == (
        _attributes(old) if old and stat.S_ISREG(old.mode) else (stat.S_IFREG | permissions, 0, 0, ())
    )


def _attributes(entry: Entry) -> tuple[object, ...]:
    return entry.mode, entry.uid, entry.gid, entry.xattrs


def _own_lines(hosts: bytes) -> list[bytes]:
    return [line for line in hosts.splitlines() if not _HOSTS_LINE.fullmatch(line)]
