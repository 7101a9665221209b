"""Waiting for a process that need not be our child."""

import asyncio
import contextlib
import os
import signal

from agentenv_host.plugin.supervisor import Exit, Process


class WatchedProcess(Process):
    def __init__(self, pid: int) -> None:
        """Raises ProcessLookupError if it is gone."""
        self.pid = pid
        self.exit = Exit("unknown")
        """Known only of a child."""
        self._pidfd = os.pidfd_open(pid)
        self._ended = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._pidfd, self._on_exit)

    def _on_exit(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        with contextlib.suppress(ChildProcessError):
            if status := os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED):
                self.exit = Exit("status" if status.si_code == os.CLD_EXITED else "signal", status.si_status)
        os.close(self._pidfd)
        self._ended.set()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def kill(self) -> None:
        if not self._ended.is_set():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    async def wait(self) -> None:
        await self._ended.wait()
