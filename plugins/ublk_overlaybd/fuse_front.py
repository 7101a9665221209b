"""Mounts the FUSE folder, or takes it over from a block server that died, and adds files to it."""

import errno
import logging
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from systemd import daemon

from agentenv_host.plugin import linux
from agentenv_plugins.ublk_overlaybd._engine import lib
from agentenv_plugins.ublk_overlaybd.engine import Disk, check
from agentenv_plugins.ublk_overlaybd.protocol import Kind

log = logging.getLogger(__name__)

_KINDS = {
    Kind.DISK: lib.FUSE_DISK,
    Kind.READ_ONLY_DISK: lib.FUSE_READ_ONLY_DISK,
    Kind.MEMORY: lib.FUSE_MEMORY,
    Kind.MEMORY_WRITE_OPEN: lib.FUSE_MEMORY_WRITE_OPEN,
}


class FuseFront:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # systemd's fd store keeps the connection open while no server runs; guests then simply wait.
        self._inherited = _take_over(daemon.listen_fds())

    @property
    def is_inherited(self) -> bool:
        """Whether the files that VMs have open still work."""
        return self._inherited is not None

    def add(self, node: int, disk: Disk, kind: Kind) -> Path:
        check(lib.fuse_add(node, disk.native, _KINDS[kind]))
        return self._folder / str(node)

    def remove(self, node: int) -> None:
        lib.fuse_remove(node)

    def serve(self) -> None:
        """Call once the files of an earlier server have been added again."""
        check(lib.fuse_serve(self._mount() if self._inherited is None else self._inherited))

    def close(self) -> None:
        linux.unmount(self._folder)
        daemon.notify("FDSTOREREMOVE=1\nFDNAME=fuse")

    def _mount(self) -> int:
        self.close()
        self._folder.mkdir(exist_ok=True)
        fd = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={fd},rootmode={stat.S_IFDIR:o},user_id=0,group_id=0,allow_other"
        linux.mount("agentenv", self._folder, "fuse.agentenv", linux.MS_NOSUID | linux.MS_NODEV, options)
        daemon.notify("FDSTORE=1\nFDNAME=fuse", fds=[fd])
        return fd


def _take_over(stored_fds: Iterable[int]) -> int | None:
    for fd in stored_fds:
        result = lib.fuse_resend(fd)
        if result == 0:
            return fd
        # Closing the last descriptor fails the unanswered requests, which would otherwise hang for ever.
        why = "this kernel is older than 6.9" if result == -errno.EINVAL else os.strerror(-result)
        log.error("cannot take over the FUSE files (%s): the VMs that use them will fail", why)
        os.close(fd)
    return None
