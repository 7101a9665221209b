"""From the name that a client gives to the snapshot that a VM starts from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from agentenv_host.plugin.builder import Builder, Disks
from agentenv_host.plugin.errors import ConflictError, NotFoundError
from agentenv_host.plugin.manifest import Manifest, Size
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.templates import BASE, DEFAULT_TAG, Template, not_found, split_reference
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.config import Config
from agentenv_host.templates.build_vm import BuildVms
from agentenv_host.templates.names import TemplateNames
from agentenv_host.templates.warm import WarmSnapshots


@dataclass(frozen=True)
class Start:
    """How a VM is to start, where that differs from its snapshot."""

    boot: bool = False
    """From the snapshot's disk, leaving its memory aside."""
    cpu_count: int | None = None
    memory_mib: int | None = None
    disks: Disks | None = None
    cold: bool = False
    """With `boot`: the name may be any image's, and only the root disk of a snapshot is used."""


@dataclass(frozen=True)
class Source:
    name: str
    """What the sandbox shows as its template."""
    snapshot: Snapshot
    size: Size
    memory_from: Snapshot | None
    """The capture to restore, if that is not the snapshot itself."""
    found_id: str
    """The snapshot's, before it was given more disks."""
    version: str
    """Tells the builds of a template apart, alike on every node."""


class StoredTemplates(Protocol):
    """The snapshot store, on a host that has one."""

    async def take_template(self, template: Template, lease: Lease) -> Snapshot: ...
    async def has_template(self, template: Template, wait_s: float) -> bool: ...


@dataclass(frozen=True)
class Resolver:
    _config: Config
    _names: TemplateNames
    _catalog: Catalog
    _vms: BuildVms
    _warm: WarmSnapshots
    _builder: Builder
    _store: StoredTemplates | None

    async def source(self, reference: str, start: Start, lease: Lease, metadata: Mapping[str, str] = {}) -> Source:
        """The SDKs send `base` when they are given no template, so only then may the metadata name an image."""
        key = self._config.templates.image_metadata_key
        image = metadata.get(key) if key and reference == BASE else None
        if start.cold:
            template, snapshot = Template(reference, DEFAULT_TAG), await self.disk_of(reference, lease)
        else:
            template, snapshot = await self.find(image or reference, lease, any_name=bool(image))
        size = self.size(start.cpu_count, start.memory_mib, usual=snapshot.manifest.size)
        has_processes = bool(template.sandbox_id or snapshot.manifest.startup)
        if not (template.sandbox_id or start.boot):
            snapshot = await self._own_capture(snapshot, size, lease) or snapshot

        memory_from, found_id = None, snapshot.id
        if start.disks and start.disks != Disks(snapshot.manifest.disk_mib):
            captured, snapshot = snapshot, await self._builder.with_disks(snapshot, start.disks, lease)
            if (memory := captured.manifest.memory) and not start.boot:
                if memory.platform.has_room_for(snapshot.manifest.drives):
                    memory_from = captured
                elif has_processes:
                    raise ConflictError(
                        f"the guest of {template.short_reference!r} is too old or too full to take more disks",
                        hint='it takes 4 read-only drives and 4 others; send "memory": false to boot from its disk',
                    )
        if not (start.boot or memory_from or snapshot.manifest.memory):
            memory_from = await self._vms.shared_guest(snapshot, size, lease)
        is_stand_in = not (template.snapshot_id or template.source)  # for one that was pulled just now, or is cold
        named = (is_stand_in and await self._names.find(image or reference)) or template
        version = named.recipe or (named.image and named.source) or named.build_id
        return Source(template.short_reference, snapshot, size, memory_from, found_id, version)

    async def find_known(self, reference: str, lease: Lease) -> tuple[Template, Snapshot]:
        """As `find`, but a typo must not put a stranger's image in its place."""
        if reference not in self._config.templates.aliases:
            await self._names.get(reference, "snapshot")
        return await self.find(reference, lease)

    async def whole_snapshot(self, reference: str, lease: Lease, *, boot: bool) -> Snapshot:
        """For a rollback, after which the sandbox may have to be resumed from that snapshot alone."""
        template, snapshot = await self.find_known(reference, lease)
        return snapshot if template.sandbox_id or boot else await self._warm.of(snapshot, snapshot.manifest.size, lease)

    async def _own_capture(self, image: Snapshot, size: Size, lease: Lease) -> Snapshot | None:
        if await self._warm.is_needed(image):
            return await self._warm.of(image, size, lease)
        if not (capture := await self._warm.find(image, size, lease)):
            self._builder.note_shared_start(image, size)
        return capture

    def size(self, cpu_count: int | None = None, memory_mib: int | None = None, *, usual: Size | None = None) -> Size:
        """What a client asks for, and otherwise `usual` or the default."""
        return self._config.sandboxes.size(cpu_count, memory_mib, usual=usual)

    async def find(self, reference: str, lease: Lease, *, any_name: bool = False) -> tuple[Template, Snapshot]:
        """A template, or else an image, which is pulled. Only with `any_name` may a bare word be an image."""
        reference = self._config.templates.aliases.get(reference, reference)
        if not (template := await self._names.find(reference)):
            if not (any_name or await self._builder.names_an_image(reference)):
                how_to_pull = "to pull an image, give its tag too" if ":" not in reference else None
                raise not_found(reference, hint=await self._names.did_you_mean(reference) or how_to_pull)
            try:
                return Template(*split_reference(reference)), await self._builder.pull(reference, lease)
            except NotFoundError as error:
                hint = await self._names.did_you_mean(reference) or error.hint
                raise NotFoundError(error.message, hint=hint) from error
        if template.snapshot_id:
            return template, await lease.get(template.snapshot_id)
        if snapshot := await lease.cached(template.source or ""):
            return template, snapshot
        if not template.stored_as:
            return template, await self._builder.pull_again(template, lease)
        if not self._store:
            raise ConflictError("the template is in a snapshot store, and this host has none")
        return template, await self._store.take_template(template, lease)

    async def disk_of(self, reference: str, lease: Lease, *, any_name: bool = True) -> Snapshot:
        """The image, or the snapshot's root disk, to boot or mount."""
        _, snapshot = await self.find(reference, lease, any_name=any_name)
        return await self._vms.image_of(snapshot, lease)

    async def manifest_of(self, template: Template) -> Manifest | None:
        """Only for looking at. None if it has been evicted, or is another node's and has not been fetched."""
        return await self._catalog.peek(template.snapshot_id, template.source)

    async def is_stored(self, template: Template, wait_s: float) -> bool:
        """If it is another node's and is in the snapshot store, its manifest is fetched."""
        stored = bool(self._store and await self._store.has_template(template, wait_s))
        if stored and template.stored_as:
            async with self._catalog.lease() as lease:
                await self.find(template.reference, lease)
        return stored
