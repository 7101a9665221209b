"""The unpacker and the reader confine themselves, once they have loaded their code and before they read any input."""

import os
import resource
from collections.abc import Collection
from itertools import pairwise

from agentenv_host.plugin.privileges import drop_root


def confine(disk_fds: Collection[int], memory_bytes: int, processor_s: int) -> None:
    """It keeps the disks and its standard streams, and can open nothing more: no file, so no module, and no socket."""
    for kept, next_kept in pairwise([2, *sorted(disk_fds), 2**31 - 1]):
        os.closerange(kept + 1, next_kept)
    _enter_empty_root()
    drop_root()
    _limit(resource.RLIMIT_NOFILE, 0)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_AS, memory_bytes)
    _limit(resource.RLIMIT_CPU, processor_s)


def forbid_new_tasks() -> None:
    """A child would outlive the kill, and keep a disk that goes on to serve a sandbox."""
    _limit(resource.RLIMIT_NPROC, 0)


def limit_output(size_bytes: int) -> None:
    _limit(resource.RLIMIT_FSIZE, size_bytes)


def signal_before_the_kill() -> None:
    """When its processor time runs out. Anyone may have sent a SIGKILL, but SIGXCPU says why."""
    most = resource.getrlimit(resource.RLIMIT_CPU)[1]
    resource.setrlimit(resource.RLIMIT_CPU, (most - 1, most))


def _enter_empty_root() -> None:
    """Nothing can be made in a folder that has been removed. Under chroot, no user namespace can be made either."""
    os.mkdir(folder := f"/run/agentenv-empty-{os.urandom(8).hex()}")
    os.chdir(folder)
    os.rmdir(folder)
    os.chroot(".")


def _limit(kind: int, most: int) -> None:
    inherited = resource.getrlimit(kind)[1]
    most = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
    resource.setrlimit(kind, (most, most))
