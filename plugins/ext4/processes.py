"""Runs the reader or the editor. A filesystem may have taken that over, so its report is bounded and checked."""

import asyncio
import logging
import math
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from agentenv_host.plugin import errors
from agentenv_host.plugin.errors import HostError, WorkloadError
from agentenv_plugins.ext4.job import OUT_OF_MEMORY
from agentenv_plugins.ext4.settings import Ext4Settings

log = logging.getLogger(__name__)

MAX_LIST_BYTES = 128 << 20
MAX_REPORT_BYTES = 1 << 16
WAIT_PER_PROCESSOR_S = 10
"""A reader that takes this much longer than its processor time is waiting for the host, which is then at fault."""
_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL
_ERRORS = (
    errors.InvalidError,
    errors.NotFoundError,
    errors.ConflictError,
    errors.UnreplayedError,
    WorkloadError,
    HostError,
)


class _Report(BaseModel):
    kind: str
    message: str
    hint: str | None


class Processes:
    def __init__(self, settings: Ext4Settings, timeout_scale: float) -> None:
        self._memory_mib = settings.memory_mib
        self.processor_s = math.ceil(settings.read_processor_s * timeout_scale)
        self.patience_s = self.processor_s * WAIT_PER_PROCESSOR_S

    @asynccontextmanager
    async def running(
        self, module: str, *arguments: str, stdout: BinaryIO | int
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """The block waits for it to end, and this then raises if it failed. Whatever happens, the process has gone."""
        argv, stdin = (sys.executable, "-P", "-m", module, *arguments), asyncio.subprocess.PIPE
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as reported, open(writing, "wb"):  # noqa: ASYNC230
            # The agent's environment has secrets.
            process = await asyncio.create_subprocess_exec(*argv, stdin=stdin, stdout=stdout, stderr=writing, env={})
            try:
                yield process
            finally:
                if process.returncode is None:
                    process.kill()
                await process.communicate()  # a pipe that is not read to its end stays open
            os.set_blocking(reading, False)
            report = reported.read(MAX_REPORT_BYTES) or b""
        if process.returncode:
            raise _failure_of(process.returncode, report, self._memory_mib, self.processor_s)


def _failure_of(status: int, printed: bytes, memory_mib: int, processor_s: int) -> errors.AgentenvError:
    """A rollout must not be able to pass for a fault of the host by making the reader fail."""
    if status == OUT_OF_MEMORY:
        message = f"it takes more than {memory_mib} MiB of memory to read"
        return WorkloadError(message, hint="see ext4.memory_mib")
    if status == -signal.SIGXCPU:
        message = f"it takes more than {processor_s} s of processor time to read"
        return WorkloadError(message, hint="see ext4.read_processor_s")
    with suppress(ValidationError, KeyError):
        report = _Report.model_validate_json(printed.rstrip().rpartition(b"\n")[2])  # warnings come before it
        return {kind.__name__: kind for kind in _ERRORS}[report.kind](report.message, hint=report.hint)
    log.error("the reader ended with status %d, and printed %r", status, printed[-4096:].decode(errors="replace"))
    if -status in _CRASHES:
        return WorkloadError("its filesystem is corrupt: it makes the reader crash")
    return HostError(f"the reader died with status {status}", hint="see the agent's log")
