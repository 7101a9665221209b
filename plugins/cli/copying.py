"""`agentenv cp`. A folder travels as one tar. A lone file goes through the file API, which also takes pipes."""

import os
import posixpath
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

from agentenv_host.plugin import tree_archive
from agentenv_host.plugin.client import RefusedError
from agentenv_host.plugin.commands import say
from agentenv_host.plugin.errors import GuestError, InvalidError, host_failure
from agentenv_host.plugin.tree_archive import TooLargeError, TreeError
from agentenv_plugins.cli.guest import CHUNK_BYTES, Guest
from agentenv_plugins.cli.guest_programs import output_of

_MAX_REPLY_BYTES = 4096
_LIMIT_HINT = "raise --max-mib if you expect that"


def copy_in(local: str, guest: Guest, remote: str) -> None:
    if not os.path.isdir(local):
        _file_in(Path(local), guest, remote)
        return
    owner = int(_busybox(guest, "id", "-u")), int(_busybox(guest, "id", "-g"))
    argv = tree_archive.unpacking_argv(_absolute(guest, remote), tree_archive.name_of(local), owner)
    try:
        for _ in output_of(guest.as_root(), argv, _warn, tree_archive.pack(local, _warn)):
            pass
    except TreeError as error:
        raise InvalidError(str(error)) from error


def copy_out(guest: Guest, remote: str, local: str, max_mib: int | None) -> None:
    """The guest has no say in the name of the copy."""
    entry = _entry(guest, remote)
    if not _is_folder(entry):
        _file_out(_at_most(guest.download(remote), max_mib), posixpath.basename(remote), entry, local)
        return
    if os.path.exists(local) and not os.path.isdir(local):
        raise InvalidError(f"cannot copy a folder onto {local}, which is not one")
    if not (local and os.path.isdir(os.path.dirname(os.path.abspath(local)))):
        raise InvalidError(f"cannot write {local!r}: the folder that would hold it does not exist")
    name = "." if remote.rstrip("/") == "~" else tree_archive.name_of(remote)
    with closing(output_of(guest.as_root(), tree_archive.packing_argv(_absolute(guest, remote)), _warn)) as tar:
        try:
            tree_archive.unpack(tar, local, name, max_bytes=(max_mib or tree_archive.DEFAULT_MAX_MIB) << 20)
        except TreeError as error:
            hint = _LIMIT_HINT if isinstance(error, TooLargeError) else None
            raise InvalidError(str(error), hint=hint) from error


def _file_in(local: Path, guest: Guest, remote: str) -> None:
    """A file that exists is written in place, and keeps its mode."""
    if not remote or remote.endswith("/") or _is_folder(_entry(guest, remote)):
        remote = posixpath.join(remote, local.name)
    is_new = _entry(guest, remote) is None
    with host_failure(f"read {local}"), local.open("rb") as file:
        status = os.fstat(file.fileno())
        guest.upload(remote, iter(lambda: file.read(CHUNK_BYTES), b""))
    if is_new and stat.S_ISREG(status.st_mode):
        root, path = guest.as_root(), _absolute(guest, remote)
        _busybox(root, "chmod", f"{stat.S_IMODE(status.st_mode):o}", path)
        _busybox(root, "touch", "-c", "-d", f"@{int(status.st_mtime)}", path)


def _file_out(content: Iterable[bytes], name: str, entry: Any, local: str) -> None:
    """A file that exists is replaced only by a whole copy, and keeps its mode."""
    is_into = local.endswith("/") or os.path.isdir(local)
    target = Path(local, name) if is_into else Path(local)
    with host_failure(f"write {target}"):
        # A link that the user has not named may have come with an earlier copy, so it is replaced and not followed.
        replaces_link = is_into and target.is_symlink()
        if not replaces_link and target.exists() and not target.is_file():  # such as /dev/stdout
            with target.open("wb") as device:
                device.writelines(content)
            return
        target = target if replaces_link else target.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            with (draft := Path(folder, "draft")).open("wb") as file:
                file.writelines(content)
            if target.exists() and not replaces_link:
                draft.chmod(target.stat().st_mode)
            elif entry:
                draft.chmod(entry["mode"] & 0o777)
                os.utime(draft, (datetime.fromisoformat(entry["modifiedTime"]).timestamp(),) * 2)
            draft.replace(target)


def _at_most(chunks: Iterable[bytes], max_mib: int | None) -> Iterator[bytes]:
    size_bytes = 0
    for chunk in chunks:
        size_bytes += len(chunk)
        if max_mib and size_bytes > max_mib << 20:
            raise InvalidError(f"the file takes more than {max_mib} MiB", hint=_LIMIT_HINT)
        yield chunk


def _entry(guest: Guest, path: str, *, follow: bool = True) -> Any:
    """What envd says of it, or None if it does not exist."""
    try:
        entry = guest.call("/filesystem.Filesystem/Stat", {"path": path or "~"})["entry"]
    except RefusedError as error:
        if error.status != 404:
            raise
        return None
    leads_somewhere = entry.get("isSymlink") and entry["type"] != "FILE_TYPE_SYMLINK"
    return _entry(guest, entry["symlinkTarget"], follow=False) if follow and leads_somewhere else entry


def _is_folder(entry: Any) -> bool:
    return bool(entry and entry["type"] == "FILE_TYPE_DIRECTORY")


def _absolute(guest: Guest, path: str) -> str:
    """As in the file API, a relative path starts at the user's home."""
    if path.startswith("/"):
        return path
    if not (home := _entry(guest, "~")):
        raise InvalidError("the user's home does not exist in the sandbox", hint="give an absolute path")
    first, _, rest = path.partition("/")
    return f"{home['path']}/{rest if first == '~' else path}"


def _busybox(guest: Guest, *arguments: str) -> bytes:
    reply = b""
    with closing(output_of(guest, [tree_archive.GUEST_BUSYBOX, *arguments], _warn)) as output:
        for chunk in output:
            if len(reply := reply + chunk) > _MAX_REPLY_BYTES:
                raise GuestError(f"the sandbox's reply to {arguments[0]} is too long")
    return reply


def _warn(message: str) -> None:
    say(f"Warning: {message}")
