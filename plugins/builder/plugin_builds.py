"""Runs the kinds of build that other plugins add."""

import dataclasses
import hashlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import BinaryIO

from agentenv_host.plugin.builder import BuildVm
from agentenv_host.plugin.builds import Order, Result, Started, Step, Steps
from agentenv_host.plugin.callers import scoped
from agentenv_host.plugin.manifest import Defaults, Drive, Size
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.templates import Template, split_reference
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.builder import guest_commands
from agentenv_plugins.builder.build import BuildServices, cache_key, finished, step_deadline, waiting_for_room
from agentenv_plugins.builder.fair_queue import FairQueue
from agentenv_plugins.builder.jobs import Job, Jobs
from agentenv_plugins.builder.uploads import CHUNK_BYTES


@dataclass(frozen=True)
class PluginBuilds:
    _services: BuildServices
    _jobs: Jobs
    _queue: FairQueue

    async def start(
        self, order: Order, tar: AsyncIterable[bytes], work: Callable[[Steps], Awaitable[Result]], *, key: str
    ) -> Started:
        services, (name, tag) = self._services, split_reference(order.name)
        size, job = services.core.resolver.size(order.cpu_count, order.memory_mib), self._jobs.new(name)
        await services.transfers.check_import(order.name)
        await services.core.check_build(size)

        async def build(lease: Lease) -> Snapshot:
            result = await work(_Steps(services, order, size, _Upload(file, digest), job, lease))
            manifest = result.disk.manifest.changed(size=size, defaults=result.defaults, startup=result.startup)
            return await finished(services, manifest, order.free_disk_mib, job, lease, force=order.force)

        async def in_its_turn(lease: Lease) -> Snapshot:
            await services.core.check_build(size)  # again, since those before it may have used the quota
            return await waiting_for_room(lambda: build(lease), job)

        async def publish(image: Snapshot) -> None:
            await services.core.names.assign(Template(name, tag, image.id, build_id=job.report.id))

        with ExitStack() as undo:
            file = undo.enter_context(await services.uploads.spool(tar))
            digest = await in_own_thread(lambda: _digest_of(file))
            shared = None if order.force else cache_key("build", key, digest, size.model_dump(), order.free_disk_mib)
            self._jobs.start(job, self._queue, in_its_turn, key=shared, publish=publish)
            undo.pop_all()
        job.outcome.add_done_callback(lambda _: file.close())
        return Started(template_id=name, build_id=job.report.id)


def _digest_of(file: BinaryIO) -> str:
    with open(file.fileno(), "rb", closefd=False) as reader:
        reader.seek(0)
        return hashlib.file_digest(reader, "sha256").hexdigest()


@dataclass(frozen=True)
class _Upload:
    file: BinaryIO
    digest: str

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, os.fstat(self.file.fileno()).st_size, CHUNK_BYTES):
            yield os.pread(self.file.fileno(), CHUNK_BYTES, offset)


@dataclass(frozen=True)
class _Steps:
    _services: BuildServices
    _order: Order
    _size: Size
    _upload: _Upload
    _job: Job
    _lease: Lease

    def say(self, line: str) -> None:
        self._job.output(line)

    async def template(self, reference: str) -> Snapshot:
        return await self._services.transfers.disk_of_template(reference, self._lease)

    async def image(self, reference: str) -> Snapshot:
        if self._order.force:
            return await self._services.transfers.fresh(reference, None, self._lease)
        return await self._services.core.resolver.disk_of(reference, self._lease)

    async def upload(self, folder: str) -> Layers:
        """It is cached, since a step that mounts it comes from the cache only while its layers are the same."""
        services, lease, key = self._services, self._lease, f"upload {scoped(self._upload.digest)} {folder}"
        if not (disk := await lease.cached(key)):
            empty = await services.transfers.empty_disk(lease)
            layers = await services.converter.folders_from({folder: self._upload.chunks()}, lease)
            await lease.cache(key, disk := await lease.add(lambda _: empty.manifest.changed(image=layers)))
        return disk.manifest.disk

    async def inspect(self, disk: Snapshot, step: Step, on_line: Callable[[str], None]) -> None:
        async with self._after(disk, step, on_line):
            pass

    async def run(self, disk: Snapshot, step: Step) -> Snapshot:
        drives = {path: [layer.id for layer in layers] for path, layers in step.drives.items()}
        key = cache_key("step", disk.id, dataclasses.asdict(step.command), drives)
        if not self._order.force and (cached := await self._lease.cached(key)):
            self.say(f"CACHED {step.label}")
            return cached
        async with self._after(disk, step, self.say) as vm:
            await self._lease.cache(key, changed := await vm.capture_disk())
        return changed

    @asynccontextmanager
    async def _after(self, disk: Snapshot, step: Step, on_line: Callable[[str], None]) -> AsyncIterator[BuildVm]:
        """Yields the VM in which the step has run. Its disk has room for a copy of its drives."""
        services, lease = self._services, self._lease
        self.say(step.label)
        drives = tuple(Drive(mount_path=path, read_only=True, image=layers) for path, layers in step.drives.items())
        copied_mib = sum(layer.stored_bytes for drive in drives for layer in drive.image) >> 20
        roomy = await services.transfers.with_free_disk(disk.manifest, self._order.free_disk_mib + copied_mib, lease)
        start = await lease.add(lambda _: roomy.changed(drives=drives, defaults=Defaults(user="root")))
        async with services.core.vms.vm(start, self._size, lease, online=True) as vm:
            async with step_deadline(services.host, step.label):
                await guest_commands.run(vm, step.command, on_line, name=step.label)
            yield vm
