"""envd's lines in /etc/hosts."""

import os

from .regular_files import open_regular

MARK = b" # set by envd"


def name_host(path: str, name: str) -> None:
    """Make `localhost` and `name` resolve, replacing the lines of an earlier call and keeping all others.

    The file is rewritten in place: this runs on every restore, and a new file would cost disk I/O.
    """
    with open(open_regular(path, os.O_RDWR | os.O_CREAT), "r+b") as file:
        old = file.read()
        new = _with_name(old, name)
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
