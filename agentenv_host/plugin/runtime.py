"""A home's runtime folder: a tmpfs for all that should last until the next reboot and no longer.

It is a mount of our own because /run is small and forbids device nodes, and because snapshots need holes
that are exact to the page. Its path is short, so any socket fits under it.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agentenv_host.plugin import linux

DEFAULT_HOME = Path("/var/lib/agentenv")
RUNTIME_ROOT = Path("/run/agentenv")


def tag_of(home: Path) -> str:
    return hashlib.sha256(bytes(home.resolve())).hexdigest()[:8]


def runtime_of(home: Path) -> Path:
    return RUNTIME_ROOT / tag_of(home)


@contextmanager
def all_homes_locked() -> Iterator[None]:
    """Held briefly, by whoever changes what the homes of a machine share."""
    RUNTIME_ROOT.mkdir(mode=0o700, exist_ok=True)
    fd = os.open(RUNTIME_ROOT, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def mount_runtime(home: Path) -> Path:
    """Mount it unless that has been done."""
    runtime = runtime_of(home)
    with all_homes_locked():
        if not runtime.is_mount():
            runtime.mkdir(exist_ok=True)
            linux.mount("agentenv", runtime, "tmpfs", linux.MS_NOSUID, "mode=0700,size=100%,huge=never")
    return runtime


def unmount_runtime_if_unused(home: Path) -> None:
    """The kernel refuses while anything is mounted or open in there, as it is under any VM or block server."""
    runtime = runtime_of(home)
    with all_homes_locked(), suppress(OSError):
        linux.unmount(runtime, lazily=False)
        runtime.rmdir()
