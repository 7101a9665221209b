"""The one place that waits for children, whether envd started them or inherited them as orphans."""

import asyncio
import ctypes
import os
import signal
from collections.abc import Callable

PR_SET_CHILD_SUBREAPER = 36


class Reaper:
    def __init__(self) -> None:
        self._watchers: dict[int, Callable[[int], None]] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._reap()

    def watch(self, pid: int, on_exit: Callable[[int], None]) -> None:
        """Pass the child's exit code, or its signal negated, to `on_exit`.

        Call this before yielding to the event loop, or the child may be taken for an orphan.
        """
        self._watchers[pid] = on_exit

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if on_exit := self._watchers.pop(pid, None):
                on_exit(os.waitstatus_to_exitcode(status))


def become_subreaper() -> None:
    """Inherit orphans as PID 1 would."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
