"""The files in /etc through which programs learn the host name and resolve others."""

import os
from collections.abc import Callable

from .regular_files import open_regular

MARK = b" # set by envd"


def name_host(path: str, name: str) -> None:
    """Make `localhost` and `name` resolve, replacing the lines of an earlier call and keeping all others."""
    _rewrite(path, lambda hosts: _with_name(hosts, name))


def set_line(path: str, line: str) -> None:
    """Make `line` the whole of the file."""
    _rewrite(path, lambda _: f"{line}\n".encode())


def _rewrite(path: str, edit: Callable[[bytes], bytes]) -> None:
    """In place: this runs on every restore, and a new file would cost disk I/O."""
    if not os.path.isfile(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # Images often link these to a file that only their own init would have made.
        if os.path.islink(path):
            os.unlink(path)
    with open(open_regular(path, os.O_RDWR | os.O_CREAT), "r+b") as file:
        old = file.read()
        new = edit(old)
        if new == old:
            return
        if len(new) > len(old):
            # On a full disk, fail before the first byte has changed.
            os.posix_fallocate(file.fileno(), 0, len(new))
        file.seek(0)
        file.write(new)
        file.truncate()


def _with_name(hosts: bytes, name: str) -> bytes:
    lines = [line for line in hosts.splitlines() if not line.endswith(MARK)]
    entries = [line.partition(b"#")[0].split() for line in lines]
    if not any(entry[:1] == [b"127.0.0.1"] and b"localhost" in entry for entry in entries):
        lines.append(b"127.0.0.1 localhost" + MARK)
    lines.append(b"127.0.1.1 " + name.encode() + MARK)
    return b"\n".join(lines) + b"\n"
