"""From what a client names to the snapshot that its VM starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agentenv_host.config import Config
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.storage import Layers
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.snapshots.manifest import Drive, Manifest, Size
from agentenv_host.templates.conversion import Converter
from agentenv_host.templates.library import Library
from agentenv_host.templates.names import BASE
from agentenv_host.templates.warm import WarmSnapshots


@dataclass(frozen=True)
class Start:
    """How a VM is to start, where that differs from its snapshot."""

    boot: bool = False
    """From the snapshot's disk, leaving its memory aside."""
    cpu_count: int | None = None
    memory_mib: int | None = None


@dataclass(frozen=True)
class WantedDrive:
    image: str | None
    """None for an empty one."""
    mount_path: str
    read_only: bool
    folder: str
    disk_mib: int | None


@dataclass(frozen=True)
class Cold:
    """What can be chosen only for a VM that boots."""

    disk_mib: int | None = None
    drives: Sequence[WantedDrive] = ()


Origin = tuple[str, Snapshot, Size]
"""With the name that the sandbox shows as its template."""


class Origins:
    def __init__(self, config: Config, library: Library, converter: Converter, warm: WarmSnapshots) -> None:
        self._config = config
        self._library = library
        self._converter = converter
        self._warm = warm

    def size(self, usual: Size, start: Start) -> Size:
        return self._config.sandboxes.size(start.cpu_count, start.memory_mib, usual=usual)

    async def of(self, reference: str, start: Start, hold: Hold, metadata: Mapping[str, str] = {}) -> Origin:
        """The SDKs send `base` when they are given no template, so only then may the metadata name an image."""
        key = self._config.templates.image_metadata_key
        image = metadata.get(key) if key and reference == BASE else None
        template, snapshot = await self._library.resolve(image or reference, hold, any_name=bool(image))
        size = self.size(snapshot.manifest.size, start)
        if not (template.sandbox_id or start.boot):
            snapshot = await self._warm.of(snapshot, size, hold)
        return template.short_reference, snapshot, size

    async def cold(self, reference: str, start: Start, cold: Cold, hold: Hold) -> Origin:
        root = (await self._library.disk_of(reference, hold)).manifest
        size, drives = self.size(root.size, start), []
        for wanted in cold.drives:
            source = await (self._library.disk_of(wanted.image, hold) if wanted.image else self._library.scratch(hold))
            layers = await self._resized(source.manifest, wanted.disk_mib, hold)
            drives.append(
                Drive(mount_path=wanted.mount_path, read_only=wanted.read_only, folder=wanted.folder, image=layers)
            )
        layers = await self._resized(root, cold.disk_mib, hold)
        manifest = root.changed(image=layers, disk_mib=cold.disk_mib or root.disk_mib, drives=tuple(drives))
        return reference, await hold.add(lambda _: manifest), size

    async def _resized(self, image: Manifest, disk_mib: int | None, hold: Hold) -> Layers:
        if disk_mib and disk_mib < image.disk_mib:
            raise InvalidError(f"a disk can grow but not shrink, and the image's has {image.disk_mib} MiB")
        return await self._converter.grown(image.disk, disk_mib or 0, hold)
