"""Writing files so that no crash leaves half of one."""

import io
import os
from pathlib import Path


def write_whole(path: Path, text: str, *, mode: int = 0o600, durable: bool = True) -> None:
    """A reader finds the old text or the new, even after a crash. Each path must have one writer at a time.

    Without `durable` it does not wait for the disk, and a loss of power may leave the file empty.
    """
    folder, name = os.path.split(path)
    fd = os.open(draft := os.path.join(folder, f".{name}.draft"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        with open(fd, "wb", buffering=io.DEFAULT_BUFFER_SIZE) as file:
            os.fchmod(fd, mode)  # whatever the umask is
            file.write(text.encode())
            file.flush()
            if durable:
                os.fsync(fd)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Makes the content of a file durable, or the names in a folder."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
