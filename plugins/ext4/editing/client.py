"""The agent's side of the editor. A filesystem may have taken that over, so all that it says is bounded and checked."""

import asyncio
import io
import json
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing, suppress
from pathlib import Path

from agentenv_host.plugin.errors import WorkloadError, host_failure
from agentenv_host.plugin.file_tree import Attributes, FileTree, Status
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.ext4.editing.job import Action, Job
from agentenv_plugins.ext4.processes import MAX_LIST_BYTES, Processes
from agentenv_plugins.ext4.settings import Ext4Settings

CHUNK_BYTES = 1 << 20
_UNCHANGED = Attributes()


class Ext4Files(FileTree):
    def __init__(self, settings: Ext4Settings, timeout_scale: float, disk: Path) -> None:
        self._settings = settings
        self._processes = Processes(settings, timeout_scale)
        self._patience_s = self._processes.patience_s
        self._disk = disk

    async def status(self, path: str) -> Status:
        return await self._one(self._job("status", path))

    async def entries(self, path: str, depth: int) -> list[Status]:
        return await self._list(self._job("entries", path, depth=depth))

    def read(self, path: str) -> AsyncGenerator[bytes]:
        return self._run(self._job("read", path))

    async def write(self, path: str, chunks: AsyncIterable[bytes], attributes: Attributes, *, force: bool) -> Status:
        return await self._one(self._job("write", path, attributes, force=force), chunks)

    async def make_directory(self, path: str, attributes: Attributes, *, force: bool) -> Status:
        return await self._one(self._job("make_directory", path, attributes, force=force))

    async def change(self, path: str, attributes: Attributes) -> Status:
        return await self._one(self._job("change", path, attributes))

    async def remove(self, path: str) -> None:
        await self._list(self._job("remove", path))

    def _job(
        self, action: Action, path: str, attributes: Attributes = _UNCHANGED, *, depth: int = 1, force: bool = False
    ) -> Job:
        return Job(
            action=action,
            disk=str(self._disk),
            path=path,
            depth=depth,
            force=force,
            uid=attributes.uid,
            gid=attributes.gid,
            mode=attributes.mode,
            max_records=self._settings.max_paths,
            memory_bytes=self._settings.memory_mib << 20,
            processor_s=self._processes.processor_s + 1,
        )

    async def _one(self, job: Job, chunks: AsyncIterable[bytes] | None = None) -> Status:
        if len(found := await self._list(job, chunks)) != 1:
            raise WorkloadError("its filesystem has made the editor answer nonsense")
        return found[0]

    async def _list(self, job: Job, chunks: AsyncIterable[bytes] | None = None) -> list[Status]:
        printed = io.BytesIO()
        async with aclosing(self._run(job, chunks)) as output:
            async for piece in output:
                if printed.tell() + printed.write(piece) > MAX_LIST_BYTES:
                    raise WorkloadError(f"the answer takes over {MAX_LIST_BYTES >> 20} MiB", hint="ask for less")
        printed.seek(0)
        return await in_own_thread(lambda: list(Status.read_lines(printed)))

    async def _run(self, job: Job, chunks: AsyncIterable[bytes] | None = None) -> AsyncGenerator[bytes]:
        """Gives what it prints. Once this has ended or been closed, the process has gone."""
        with host_failure("edit a disk"):
            async with self._processes.running(__package__, json.dumps(job), stdout=asyncio.subprocess.PIPE) as process:
                assert process.stdout
                await self._feed(process, chunks)
                while piece := await asyncio.wait_for(process.stdout.read(CHUNK_BYTES), self._patience_s):
                    yield piece
                await asyncio.wait_for(process.wait(), self._patience_s)

    async def _feed(self, process: asyncio.subprocess.Process, chunks: AsyncIterable[bytes] | None) -> None:
        """If `chunks` fails, the editor never sees the end of its input."""
        assert process.stdin
        if chunks:
            async for chunk in chunks:
                if process.stdin.is_closing():  # the editor says why it stopped reading
                    break
                with suppress(BrokenPipeError, ConnectionResetError):
                    process.stdin.write(chunk)
                    await asyncio.wait_for(process.stdin.drain(), self._patience_s)
        process.stdin.close()
