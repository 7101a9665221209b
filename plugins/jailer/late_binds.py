"""Adds bind mounts to the private root of a process that is already running."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from agentenv_host.plugin import linux
from agentenv_host.plugin.supervisor import Bind


def add_binds(pid: int, root: Path, binds: Sequence[Bind]) -> None:
    """Leaves the calling thread in the process's mount namespace, so that thread must end with this call."""
    with ExitStack() as files:

        def opened(path: str, folder_fd: int | None = None) -> int:
            files.callback(os.close, fd := os.open(path, os.O_RDONLY, dir_fd=folder_fd))
            return fd

        process = opened(f"/proc/{pid}")
        its_root = opened("root", process)
        if not os.path.samestat(os.fstat(its_root), root.stat()):
            raise ProcessLookupError(f"process {pid} is no longer the one in {root}")
        mounts = [files.enter_context(linux.detached_bind(bind.source, writable=bind.writable)) for bind in binds]
        linux.unshare(linux.CLONE_FS)  # or the other threads' root would change too
        linux.setns(opened("ns/mnt", process), linux.CLONE_NEWNS)
        for mount, bind in zip(mounts, binds, strict=True):
            linux.attach_mount(mount, its_root, Path(bind.target).relative_to("/"))
