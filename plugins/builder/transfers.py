"""Pulls and imports: bringing images in from registries and archives."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.builds import FREE_DISK_MIB
from agentenv_host.plugin.errors import AgentenvError, InvalidError, NotFoundError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.images import TAR, Credentials, Image, ImageConfig
from agentenv_host.plugin.manifest import Defaults, Manifest, Startup
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.templates import (
    DEFAULT_TAG,
    Template,
    TemplateSettings,
    check_name,
    split_reference,
)
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.builder.conversion import Converter
from agentenv_plugins.builder.downloads import Downloads
from agentenv_plugins.builder.fair_queue import FairQueue
from agentenv_plugins.builder.jobs import Job, Jobs, Publish
from agentenv_plugins.builder.settings_limits import within_limits

PROGRESS_INTERVAL_S = 2
_BUILD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
START_LABEL, READY_LABEL = "agentenv.start-command", "agentenv.ready-command"
SOURCE_LABEL = "agentenv.source"
"""The pinned image that a lazy copy was made from. So the registry is the only record of what is finished."""
_OWN_LABELS = START_LABEL, READY_LABEL, SOURCE_LABEL
"""They describe one image, and not those that are built from it."""


class Transfers:
    def __init__(self, host: Host, services: BuilderServices, jobs: Jobs, converter: Converter) -> None:
        self._host = host
        self._source = services.images
        self._storage = services.storage
        self._names = services.names
        self._resolver = services.resolver
        self._lease = services.lease
        self._jobs = jobs
        self._converter = converter
        self.queue = FairQueue(host.settings(TemplateSettings).parallel_transfers)

    # Finding.

    async def names_an_image(self, reference: str) -> bool:
        """A mistyped or deleted template must not start some stranger's image."""
        name, tag = split_reference(reference)
        if not await self._names.is_all_pulled(name) or _BUILD_ID.fullmatch(tag):
            return False
        try:
            self._source.check_reference(reference)
        except InvalidError:
            return False
        return "/" in name or tag != DEFAULT_TAG

    async def pulled(self, reference: str, lease: Lease) -> Snapshot:
        job = self._jobs.leader(f"pull {reference}") or await self.pull(reference)
        return await job.snapshot(lease)

    async def pulled_again(self, template: Template, lease: Lease) -> Snapshot:
        assert template.source
        job = self._jobs.leader(f"pull {template.source}") or self._pull(self._jobs.new(template.name), template.source)
        return await job.snapshot(lease)

    async def disk_of_template(self, reference: str, lease: Lease) -> Snapshot:
        """Like `disk_of`, but a name that is neither a template nor an alias is never taken for an image."""
        if reference not in self._host.settings(TemplateSettings).aliases:
            await self._names.get(reference)
        return await self._resolver.disk_of(reference, lease)

    async def fresh(self, reference: str, credentials: Credentials | None, lease: Lease) -> Snapshot:
        """Like the resolver's `disk_of`, but a registry is asked what the name now means. It makes no template."""
        reference = self._host.settings(TemplateSettings).aliases.get(reference, reference)
        if (template := await self._names.find(reference)) and not template.image:
            return await self._resolver.disk_of(template.reference, lease)
        if template and template.image and template.image != reference:
            reference, credentials = template.image, None  # a password is for the registry that its owner named
        return await self._pull(self._jobs.new(split_reference(reference)[0]), reference, credentials).snapshot(lease)

    async def defaults_of(self, reference: str, *, fresh: bool) -> Defaults:
        """Of what `fresh` or the resolver's `disk_of` would give. An image that is not here is not pulled.

        Another node's template is taken from the snapshot store, since only that has its manifest.
        """
        name = self._host.settings(TemplateSettings).aliases.get(reference, reference)
        image: str | None = name
        if template := await self._names.find(name):
            if not (fresh and template.image) and (manifest := await self._resolver.manifest_of(template)):
                return manifest.defaults
            image = template.image if fresh else template.image and template.source
        if image:
            self._source.check_reference(image)
            with suppress(NotFoundError):  # the resolver's error also suggests a name
                return _defaults_of((await in_own_thread(lambda: self._source.fetch(image, None))).config)
        async with self._lease() as lease:
            return (await self._resolver.disk_of(reference, lease)).manifest.defaults

    async def empty_disk(self, lease: Lease) -> Snapshot:
        if not (snapshot := await lease.cached("scratch")):
            await lease.cache(
                "scratch", snapshot := await self.store(Image(ImageConfig(), (), None), self._jobs.new(""), lease)
            )
        return snapshot

    # Coming in.

    async def pull(self, reference: str, *, name: str | None = None, if_missing: bool = False) -> Job:
        """Makes a template that is called `name`, or else as the image is."""
        self._source.check_reference(reference)
        if name:
            check_name(name)
        called = name or reference
        await self._names.check_free_for_image(called)
        existing = await self._names.find(called) if if_missing else None
        job = self._jobs.new(split_reference(called)[0])

        async def publish(snapshot: Snapshot) -> None:
            source, build_id = snapshot.manifest.source, job.report.id
            await self._names.assign(
                Template(*split_reference(called), source=source, image=reference, build_id=build_id)
            )

        async def keep(lease: Lease) -> Snapshot:
            job.say(f"{called} was imported or built here, and stays as it is")
            return (await self._resolver.find(called, lease))[1]

        if existing and existing.image and existing.source:
            return self._pull(job, existing.source, prefer_cached=True)
        if existing:
            return self._jobs.start(job, FairQueue(1), keep)
        return self._pull(job, reference, publish=publish)

    def _pull(
        self,
        job: Job,
        reference: str,
        credentials: Credentials | None = None,
        *,
        prefer_cached: bool = False,
        publish: Publish | None = None,
    ) -> Job:
        async def work(lease: Lease) -> Snapshot:
            if prefer_cached and (snapshot := await lease.cached(reference)):
                job.say(f"{reference} is here already")
                return snapshot
            job.say(f"Pulling {reference}")
            image = await in_own_thread(lambda: self._source.fetch(reference, credentials))
            assert image.pinned
            snapshot = await lease.cached(image.pinned)
            # The first release kept fewer of an image's settings.
            if not snapshot or snapshot.manifest.defaults != _defaults_of(image.config):
                snapshot = await self.store(image, job, lease, shared=not credentials)
                await lease.cache(image.pinned, snapshot)
            job.say(f"It is {image.pinned}")
            return snapshot

        key = None if credentials else f"pull {reference}"
        return self._jobs.start(job, self.queue, work, key=key, publish=publish)

    async def check_import(self, name: str) -> None:
        check_name(name)
        await self._names.check_free_for_image(name)
        self._jobs.check_room()

    def import_archive(self, archive: BinaryIO, name: str) -> Job:
        """Takes over the file."""
        job = self._jobs.new(split_reference(name)[0])

        async def work(lease: Lease) -> Snapshot:
            return await self.store(await in_own_thread(lambda: self._source.read_archive(archive)), job, lease)

        async def publish(snapshot: Snapshot) -> None:
            await self._names.assign(Template(*split_reference(name), snapshot.id, build_id=job.report.id))

        with ExitStack() as undo:
            undo.enter_context(archive)
            self._jobs.start(job, self.queue, work, publish=publish)
            undo.pop_all()
        job.outcome.add_done_callback(lambda _: archive.close())
        return job

    async def store(self, image: Image, job: Job, lease: Lease, *, shared: bool = False) -> Snapshot:
        """Converts the layers that are not here yet. Only the lease keeps the result. See `Converter.add`."""
        config = image.config
        defaults = _defaults_of(config, lambda text: job.say(text, "warn"))
        layers = await self._layers_of(image, job, lease, shared=shared)
        commands = config.labels.get(START_LABEL), config.labels.get(READY_LABEL)
        manifest = Manifest(
            layer_format=self._storage.layer_format,
            size=self._resolver.size(),
            disk_mib=await self._storage.disk_bytes(layers) >> 20,
            defaults=defaults,
            image=layers,
            source=image.pinned,
            startup=Startup(start=commands[0], ready=commands[1], online=False) if any(commands) else None,
        )
        manifest = await self.with_free_disk(manifest, FREE_DISK_MIB, lease)
        return await lease.add(lambda _: manifest)

    async def _layers_of(self, image: Image, job: Job, lease: Lease, *, shared: bool) -> Layers:
        if len(formats := {layer.format for layer in image.layers}) > 1:
            raise InvalidError(f"the image mixes layers of the formats {' and '.join(sorted(formats))}")
        layers: Layers = await self._converter.empty_disk(lease) if formats <= {TAR} else ()
        downloads = Downloads([layer.blob for layer in image.layers], self._host.home)
        try:
            for number, layer in enumerate(image.layers, 1):
                blob, label = layer.blob, f"Layer {number} of {len(image.layers)}"
                job.say(f"{label}: {blob.digest[:19]}, {blob.size / 2**20:.1f} MiB")
                chunks = downloads.chunks(number - 1) if image.pinned else blob.chunks()  # an archive is here already
                chunks = _reported(chunks, blob.size, label, job)
                try:
                    layers = await self._converter.add(layers, layer, chunks, lease, shared=shared)
                except AgentenvError as error:
                    raise type(error)(f"layer {number}, {blob.digest}: {error.message}", hint=error.hint) from error
        finally:
            await in_own_thread(downloads.close)
        return layers

    async def with_free_disk(self, manifest: Manifest, free_mib: int, lease: Lease) -> Manifest:
        """What its layers store is never less than what its files take. ext4 keeps 2% for itself."""
        needed_mib = int(((sum(layer.stored_bytes for layer in manifest.image) >> 20) + free_mib) * 1.03)
        if needed_mib <= manifest.disk_mib:
            return manifest
        disk_mib = needed_mib + -needed_mib % 1024
        return manifest.changed(image=await self._converter.grown(manifest.image, disk_mib, lease), disk_mib=disk_mib)


def _defaults_of(config: ImageConfig, warn: Callable[[str], None] = lambda _: None) -> Defaults:
    labels = {name: text for name, text in config.labels.items() if name not in _OWN_LABELS}
    return Defaults(
        user=config.user or "root",
        workdir=config.workdir,
        environment=dict(config.environment),
        image=within_limits(config.settings.model_copy(update={"labels": labels}), warn),
    )


def _reported(source: Iterator[bytes], size_bytes: int, label: str, job: Job) -> Iterator[bytes]:
    """For another thread to read."""
    loop = asyncio.get_running_loop()

    def chunks() -> Iterator[bytes]:
        done, reported_at = 0, time.monotonic()
        for chunk in source:
            done += len(chunk)
            if time.monotonic() - reported_at > PROGRESS_INTERVAL_S:
                reported_at = time.monotonic()
                loop.call_soon_threadsafe(job.output, f"{label}: {done / size_bytes:.0%}")
            yield chunk

    return chunks()
