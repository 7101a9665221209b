"""The route that builds a Dockerfile for a client that cannot read one."""

import asyncio
import logging
import math
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ConfigDict, Field

from agentenv_host.plugin.builds import FREE_DISK_MIB
from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import HostError, InvalidError, host_failure
from agentenv_host.plugin.operations import Call, CpuCount, DiskMib, MemoryMib, Name, Reply, operation
from agentenv_host.plugin.templates import TemplateSettings
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.builder import context_reader
from agentenv_plugins.builder.build import BuildServices
from agentenv_plugins.builder.build_requests import BuildRequests
from agentenv_plugins.builder.context_reader import Download, Reading, Task
from agentenv_plugins.builder.fair_queue import FairQueue
from agentenv_plugins.builder.job_replies import Started
from agentenv_plugins.builder.uploads import CHUNK_BYTES

log = logging.getLogger(__name__)

READER_PROCESSOR_S = 600
MAX_READING_BYTES = 4 << 20


class ContextBuild(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    cpu_count: CpuCount | None = Field(default=None, alias="cpuCount")
    memory_mb: MemoryMib | None = Field(default=None, alias="memoryMB")
    min_free_disk_mb: DiskMib = Field(default=FREE_DISK_MIB, alias="minFreeDiskMb")
    force: bool = False


class DownloadsNeeded(Reply):
    """Nothing has started. Send the tar again, with each of these as `.agentenv-downloads/<key>/<its name>`."""

    downloads: list[Download]


class ContextRoutes:
    def __init__(self, services: BuildServices, builds: BuildRequests) -> None:
        self._services = services
        self._builds = builds
        self._readers = FairQueue(services.host.settings(TemplateSettings).parallel_builds)
        self._scratch = services.host.home / "contexts"
        shutil.rmtree(self._scratch, ignore_errors=True)  # what a crash has left
        self._scratch.mkdir(mode=0o700, exist_ok=True)

    @operation("POST", "/templates/contexts", status=(202, 200), access=Access.TEAM, stores=True)
    async def build(self, call: Call, query: ContextBuild) -> Started | DownloadsNeeded:
        """Start to make a template from the request's body: a plain tar of a folder that has a Dockerfile."""
        size = self._services.core.resolver.size(query.cpu_count, query.memory_mb)
        await self._services.transfers.check_import(query.name)
        await self._services.core.check_build(size)  # before the upload
        with await self._services.uploads.spool(call.request.content.iter_any()) as tar:
            async with self._readers.place(call.caller.team):
                reading = await self._read(tar, query.force)
        if reading.downloads:
            call.status = 200
            return DownloadsNeeded(downloads=reading.downloads)
        if not reading.recipe:
            raise (HostError if reading.is_hosts_fault else InvalidError)(reading.error[:2000])
        job = (await self._builds.reserve(query.name, [], size, query.min_free_disk_mb)).job
        for warning in reading.warnings:
            job.output(f"Warning: {warning}")
        recipe = reading.recipe.model_copy(update={"force": query.force})
        await self._builds.start(job.report.id, recipe, None, {}, from_template=False)
        return Started.of(job.report)

    async def _read(self, tar: BinaryIO, force: bool) -> Reading:
        """The files that its recipe copies are then among the uploads."""
        uploads = self._services.uploads
        with host_failure("unpack the build context"):
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            try:
                reading = await self._run_reader(tar, folder, force)
                for upload in reading.recipe.uploads() if reading.recipe else ():
                    if not uploads.has(upload):
                        await uploads.put(upload, _chunks(folder / upload))
                return reading
            finally:
                await in_own_thread(lambda: shutil.rmtree(folder))

    async def _run_reader(self, tar: BinaryIO, folder: Path, force: bool) -> Reading:
        host = self._services.host
        task = Task(
            tar_fd=tar.fileno(),
            folder=folder,
            max_bytes=host.settings(TemplateSettings).disk_gib << 30,
            processor_s=math.ceil(READER_PROCESSOR_S * host.timeout_scale),
        )
        argv = sys.executable, "-P", "-X", "utf8", "-m", context_reader.__name__, task.model_dump_json()
        os.lseek(task.tar_fd, 0, os.SEEK_SET)
        ours, theirs = socket.socketpair()
        with ours, theirs, tempfile.TemporaryFile(dir=self._scratch) as errors:
            process = await asyncio.create_subprocess_exec(
                *argv, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=errors, pass_fds=[task.tar_fd], env={}
            )
            theirs.close()
            try:
                if reading := await self._converse(ours, force):
                    return reading
                if (status := await process.wait()) == -signal.SIGKILL:
                    raise InvalidError(f"reading the build context was killed, as it is after {task.processor_s} s")
                log.error("the reader of a build context gave %d: %r", status, os.pread(errors.fileno(), 4096, 0))
                raise HostError("the build context could not be read; the agent's log has the reason")
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    async def _converse(self, connection: socket.socket, force: bool) -> Reading | None:
        """Answers the reader's questions. None if it ends without a result."""
        lines, answers = await asyncio.open_unix_connection(sock=connection.dup(), limit=MAX_READING_BYTES)
        with closing(answers):
            while True:
                try:
                    reading = Reading.model_validate_json(await lines.readuntil())
                except (asyncio.IncompleteReadError, ConnectionError):
                    return None
                except asyncio.LimitOverrunError:
                    raise InvalidError(f"the Dockerfile's steps take more than {MAX_READING_BYTES >> 20} MiB") from None
                if reading.asks_about is None:
                    return reading
                defaults = await self._services.transfers.defaults_of(reading.asks_about, fresh=force)
                answers.write(f"{defaults.model_dump_json()}\n".encode())


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:  # noqa: ASYNC230
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield chunk
