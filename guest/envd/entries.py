"""What clients are told about a file. Everything here blocks."""

import os
import stat
from contextlib import suppress
from datetime import datetime, timedelta

from .accounts import group_names, user_names
from .metadata import read_metadata

_EPOCH = datetime(1970, 1, 1)
# The years 1 to 9999. A client would refuse a whole listing over one time outside them.
_FIRST_S, _LAST_S = -62_135_596_800, 253_402_300_799


class Describer:
    """Reads the account files once, so make one for each request."""

    def __init__(self) -> None:
        self._users = user_names()
        self._groups = group_names()

    def describe(self, path: str) -> dict[str, object]:
        """An `EntryInfo` message. A symlink has its target's type and metadata, and its own other fields."""
        status = os.lstat(path)
        entry: dict[str, object] = {
            "name": as_unicode(os.path.basename(path) or "/"),
            "path": as_unicode(path),
            "type": _type(status.st_mode),
            "size": str(status.st_size),
            "mode": status.st_mode & 0o777,
            "permissions": stat.filemode(status.st_mode),
            "owner": as_unicode(self._users.get(status.st_uid, str(status.st_uid))),
            "group": as_unicode(self._groups.get(status.st_gid, str(status.st_gid))),
            "modifiedTime": _timestamp(status.st_mtime_ns),
        }
        if stat.S_ISLNK(status.st_mode):
            entry |= {"isSymlink": True, "symlinkTarget": as_unicode(os.readlink(path))}
            with suppress(OSError):  # A link that leads nowhere is still an entry.
                target = os.path.realpath(path, strict=True)
                entry |= {"type": _type(os.stat(target).st_mode), "symlinkTarget": as_unicode(target)}
        with suppress(OSError):
            if metadata := read_metadata(path):
                entry["metadata"] = {as_unicode(key): value for key, value in metadata.items()}
        return entry


def as_unicode(name: str) -> str:
    """Protobuf's strings cannot carry a name that is not UTF-8."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="replace")


def _type(mode: int) -> str:
    # The SDKs hide entries of no type, so sockets, FIFOs and devices count as files.
    if stat.S_ISLNK(mode):
        return "FILE_TYPE_SYMLINK"
    return "FILE_TYPE_DIRECTORY" if stat.S_ISDIR(mode) else "FILE_TYPE_FILE"


def _timestamp(unix_ns: int) -> str:
    seconds, nanoseconds = divmod(unix_ns, 10**9)
    moment = _EPOCH + timedelta(seconds=min(max(seconds, _FIRST_S), _LAST_S))
    return f"{moment.isoformat()}.{nanoseconds:09}Z"
