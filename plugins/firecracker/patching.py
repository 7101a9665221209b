"""Writes a memory patch into Firecracker in the middle of a snapshot's load, by holding it with ptrace.

One API call both maps the memory image and restores the processors and devices. After that call is too late: it has
written the generation id and the clock's pages, and in 1.12 read the virtio rings. So the loading thread is stepped
from one system call to the next until the image is mapped. The rest of the load then sees what it would in the
snapshot's own image.
"""

import asyncio
import ctypes
import os
from collections.abc import Awaitable, Callable

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.memory_patch import MemoryPatch, mappings_of
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.plugin.vmm import MEMORY_IMAGE

_DETACH, _SYSCALL, _SEIZE, _INTERRUPT = 17, 24, 0x4206, 0x4207
_TRACESYSGOOD, _EXITKILL = 0x1, 0x100000
_NOT_A_SIGNAL = 0x80
"""The status of a stop at a system call or an event is at least this."""

_libc = ctypes.CDLL(None, use_errno=True)


async def load_with_patch(pid: int, memory_bytes: int, patch: MemoryPatch, load: Callable[[], Awaitable[None]]) -> None:
    """`load` makes the API call, and leaves the guest paused. After a failure the caller must end the process."""
    loop, traced = asyncio.get_running_loop(), asyncio.Event()

    def trace() -> None:
        _seize(pid)
        loop.call_soon_threadsafe(traced.set)
        _patch_once_mapped(pid, memory_bytes, patch)

    async def load_once_traced() -> None:
        await traced.wait()
        await load()

    steps = asyncio.create_task(in_own_thread(trace)), asyncio.create_task(load_once_traced())
    try:
        await asyncio.gather(*steps)
    finally:
        for step in steps:
            step.cancel()


def _seize(pid: int) -> None:
    """Its main thread. The kernel kills the process if the calling thread ends without having let go of it."""
    try:
        _ptrace(_SEIZE, pid, _TRACESYSGOOD | _EXITKILL)
    except PermissionError as error:
        hint = "let root use ptrace, or set sandboxes.max_memory_patch_mib to 0"
        raise HostError(f"cannot trace Firecracker: {error.strerror}", hint=hint) from error
    _ptrace(_INTERRUPT, pid)


def _patch_once_mapped(pid: int, memory_bytes: int, patch: MemoryPatch) -> None:
    while (signal := _next_stop(pid)) is not None:
        mappings = mappings_of(pid, MEMORY_IMAGE)
        if sum(mapping.length for mapping in mappings) == memory_bytes:
            patch.write(pid, mappings)
            _ptrace(_DETACH, pid, signal)
            return
        _ptrace(_SYSCALL, pid, signal)


def _next_stop(pid: int) -> int | None:
    """The signal to pass on, or 0. None if it has exited: the API call says why, and the supervisor reaps it."""
    try:
        found = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    except ChildProcessError:
        return None
    if not found or found.si_code != os.CLD_TRAPPED:
        return None
    return found.si_status if found.si_status < _NOT_A_SIGNAL else 0


def _ptrace(request: int, pid: int, data: int = 0) -> None:
    if _libc.ptrace(request, pid, None, ctypes.c_long(data)):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
