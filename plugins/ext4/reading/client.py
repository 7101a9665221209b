"""The agent's side of the reader. A filesystem may have taken that over, so all that it says is bounded and checked."""

import asyncio
import json
import logging
import math
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from agentenv_host.plugin import errors
from agentenv_host.plugin.errors import HostError, WorkloadError, host_failure
from agentenv_host.plugin.filesystem_reader import Change, DiskPair, DiskRecord, Entry, FilesystemReader
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.ext4.job import OUT_OF_MEMORY
from agentenv_plugins.ext4.reading.job import Job, Task
from agentenv_plugins.ext4.settings import Ext4Settings

log = logging.getLogger(__name__)

RecordT = TypeVar("RecordT", bound=DiskRecord)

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


class Ext4Reader(FilesystemReader):
    index_format = "ext4 1"

    def __init__(self, settings: Ext4Settings, timeout_scale: float, scratch: Path) -> None:
        self._settings = settings
        self._processor_s = math.ceil(settings.read_processor_s * timeout_scale)
        self._scratch = scratch

    async def replay_journal(self, disk: Path, output: BinaryIO) -> None:
        with host_failure("open a disk"):
            size_bytes = await asyncio.to_thread(_size_of, disk)
        await self._run("replay", [disk], output, size_bytes)

    async def write_index(self, disk: Path, output: BinaryIO) -> None:
        await self._run("index", [disk], output, self._settings.memory_mib << 20)

    async def entries(self, disk: Path, path: bytes) -> list[Entry]:
        return await self._list(Entry, "entries", [disk], [path])

    async def read(self, disk: Path, path: bytes, offset: int, length: int) -> bytes:
        with host_failure("read a file"), tempfile.TemporaryFile(dir=self._scratch) as output:
            await self._run("read", [disk], output, length, [path], [range(offset, offset + length)])
            return await in_own_thread(output.read)

    async def changes(self, pair: DiskPair, root: bytes, watched: Sequence[bytes]) -> list[Change]:
        return await self._list(Change, "changes", [pair.old, pair.new, pair.index], [root, *watched], pair.ranges)

    async def write_patch(self, pair: DiskPair, roots: Sequence[bytes], output: BinaryIO) -> None:
        disks = [pair.old, pair.new, pair.index]
        await self._run("patch", disks, output, self._settings.max_answer_mib << 20, roots, pair.ranges)

    async def _list(
        self, model: type[RecordT], task: Task, disks: list[Path], paths: list[bytes], ranges: Sequence[range] = ()
    ) -> list[RecordT]:
        with host_failure("read a disk"), tempfile.TemporaryFile(dir=self._scratch) as output:
            await self._run(
                task, disks, output, min(MAX_LIST_BYTES, self._settings.max_answer_mib << 20), paths, ranges
            )
            return await in_own_thread(lambda: list(model.read_lines(output)))

    async def _run(
        self,
        task: Task,
        disks: list[Path],
        output: BinaryIO,
        output_bytes: int,
        paths: Sequence[bytes] = (),
        ranges: Sequence[range] = (),
    ) -> None:
        """Whatever happens, the process has gone by the end."""
        job = Job(
            task=task,
            disks=list(map(str, disks)),
            paths=[path.hex() for path in paths],
            ranges=[(each.start, each.stop) for each in ranges],
            max_records=self._settings.max_paths,
            output_bytes=output_bytes,
            memory_bytes=self._settings.memory_mib << 20,
            processor_s=self._processor_s + 1,
        )
        with host_failure("read a disk"):
            reading, writing = os.pipe()
            with open(reading, "rb", buffering=0) as printed, open(writing, "wb"):  # noqa: ASYNC230
                status = await self._wait_for(job, output, writing)
                os.set_blocking(reading, False)
                report = printed.read(MAX_REPORT_BYTES) or b""
        if status:
            raise failure_of(status, report, self._settings.memory_mib, self._processor_s)
        output.seek(0)

    async def _wait_for(self, job: Job, output: BinaryIO, report_fd: int) -> int:
        argv, stdin = (sys.executable, "-P", "-m", __package__), asyncio.subprocess.PIPE
        # The agent's environment has secrets.
        process = await asyncio.create_subprocess_exec(*argv, stdin=stdin, stdout=output, stderr=report_fd, env={})
        try:
            async with asyncio.timeout(self._processor_s * WAIT_PER_PROCESSOR_S):
                await process.communicate(json.dumps(job).encode())
                return await process.wait()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()


def failure_of(status: int, printed: bytes, memory_mib: int, processor_s: int) -> errors.AgentenvError:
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


def _size_of(disk: Path) -> int:
    with disk.open("rb") as file:
        return file.seek(0, os.SEEK_END)
