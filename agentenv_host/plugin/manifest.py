"""What a snapshot is made of. This is a stored format. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from agentenv_host.plugin.cpu import Processor
from agentenv_host.plugin.density import Balloon
from agentenv_host.plugin.storage import Layer, Layers
from agentenv_host.plugin.stored import Stored, Whole
from agentenv_host.plugin.vmm import Machine, VmmIdentity, drive_path

_Layers = tuple[Whole[Layer], ...]


class Healthcheck(Stored):
    """As in Docker, a time or count of 0 stands for its default."""

    test: tuple[str, ...] = ()
    """NONE; CMD and a program's arguments; or CMD-SHELL and a script for the image's shell."""
    interval_s: float = 0
    timeout_s: float = 0
    start_period_s: float = 0
    start_interval_s: float = 0
    retries: int = 0


class ImageSettings(Stored):
    """What an image's config says besides its user, folder and variables."""

    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    stop_signal: str | None = None
    shell: tuple[str, ...] = ()
    """Empty stands for /bin/sh -c."""
    on_build: tuple[str, ...] = ()
    exposed_ports: tuple[str, ...] = ()
    """Sorted, and like 80/tcp."""
    volumes: tuple[str, ...] = ()
    """Sorted."""
    labels: dict[str, str] = Field(default={})


class Defaults(Stored):
    """What a command gets unless it asks for something else."""

    user: str
    workdir: str | None = None
    environment: dict[str, str] = Field(default={})
    image: ImageSettings = Field(default=ImageSettings(), exclude_if=lambda image: image == ImageSettings())


class Size(Stored):
    cpu_count: int
    memory_mib: int


class Platform(Stored):
    """What a VM was booted on. Its memory makes sense nowhere else."""

    vmm: Whole[VmmIdentity]
    balloon: Whole[Balloon] | None
    guest: str
    """The digest of the kernel and envd that are running in it."""
    tools: _Layers
    drives: tuple[bool, ...] = ()
    """For each extra block device, whether it is read-only."""
    takes_disks: bool = Field(default=False, exclude_if=lambda takes: not takes)
    """Whether a restore may have a larger root disk, and drives on the devices that were empty."""
    processor: Processor | None = Field(default=None, exclude_if=lambda processor: not processor)
    """Of the host on which it last ran."""

    def places(self, drives: Sequence["Drive"]) -> list[int]:
        """The number of each drive's device, from 1: the first free one of its kind. Shorter if some do not fit."""
        free = {kind: [n for n, each in enumerate(self.drives, 1) if each == kind] for kind in (True, False)}
        return [free[drive.read_only].pop(0) for drive in drives if free[drive.read_only]]

    def has_room_for(self, drives: Sequence["Drive"]) -> bool:
        return self.takes_disks and len(self.places(drives)) == len(drives)

    def machine(self, size: Size, drives: Sequence["Drive"] = ()) -> Machine:
        empty = sorted(set(range(1, len(self.drives) + 1)) - set(self.places(drives))) if self.takes_disks else ()
        return Machine(size.cpu_count, size.memory_mib, self.balloon, self.drives, tuple(map(drive_path, empty)))


class Memory(Stored):
    layers: _Layers
    platform: Platform
    unsynced: bool = Field(default=False, exclude_if=lambda unsynced: not unsynced)
    """The guest did not sync its disks in time for this capture."""
    base_id: str | None = Field(default=None, exclude_if=lambda base_id: not base_id)
    """The top layer of the image that its sandbox shared with others, such as its template's."""

    @property
    def base(self) -> Layers:
        """That image. Empty if it has none, or compaction has merged that with later layers."""
        ids = [layer.id for layer in self.layers]
        return self.layers[: ids.index(self.base_id) + 1] if self.base_id in ids[:-1] else ()


class Origin(Stored):
    """The root disk that a sandbox started from."""

    sandbox_id: str
    disk: _Layers
    unsynced_id: str | None = None
    """The snapshot, on the node where it started, whose memory had writes that this disk lacks."""


class Drive(Stored):
    """A disk besides the root disk."""

    mount_path: str
    read_only: bool
    folder: str = ""
    """The part of it that is mounted."""
    image: _Layers
    changes: _Layers = ()

    @property
    def disk(self) -> Layers:
        return self.image + self.changes


class Startup(Stored):
    """Shell commands that run before a template's memory is captured."""

    start: str | None = None
    ready: str | None = None
    """Repeated until it succeeds."""
    online: bool = True
    """Not if they came with an image, since they run before any sandbox's network policy applies."""


class Manifest(Stored):
    format: Literal[1] = 1
    layer_format: str
    size: Size
    disk_mib: int
    defaults: Defaults
    image: _Layers
    """The disk that the template started with. Many share it, so compaction leaves it alone."""
    changes: _Layers = ()
    """What has been written to the disk since."""
    source: str | None = None
    """The pinned image that it started as."""
    drives: tuple[Drive, ...] = ()
    startup: Startup | None = None
    memory: Memory | None = None
    """Without it, the snapshot is booted from its disk."""
    added_bytes: int = 0
    """What its capture stored that its parent had not."""
    origin: Origin | None = Field(default=None, exclude_if=lambda origin: not origin)
    """Of the sandbox that it was captured from."""

    @property
    def is_synced(self) -> bool:
        """Whether its disks have all that was written before its capture. The first release's guest is not asked."""
        return not self.memory or (self.memory.platform.takes_disks and not self.memory.unsynced)

    @property
    def disk(self) -> Layers:
        return self.image + self.changes

    @property
    def memory_layers(self) -> Layers:
        return self.memory.layers if self.memory else ()

    def is_capture_of(self, sandbox_id: str) -> bool:
        return self.origin is not None and self.origin.sandbox_id == sandbox_id

    def writable_drives(self) -> list[int]:
        """By number. The root disk is 0."""
        return [0, *(number for number, drive in enumerate(self.drives, 1) if not drive.read_only)]

    def disk_of(self, drive: int) -> Layers:
        return self.drives[drive - 1].disk if drive else self.disk

    def layers(self) -> set[Layer]:
        tools = self.memory.platform.tools if self.memory else ()
        drives = (layer for drive in self.drives for layer in drive.disk)
        return {*self.disk, *self.memory_layers, *tools, *drives, *(self.origin.disk if self.origin else ())}

    def layer_ids(self) -> set[str]:
        return {layer.id for layer in self.layers()}

    def changed(self, **fields: Any) -> "Manifest":
        return self.model_copy(update=fields)

    def as_image(self) -> "Manifest":
        """Its root disk alone, as the start of something new."""
        bare = self.changed(drives=(), startup=None, memory=None, origin=None)
        return bare.changed(image=self.disk, changes=(), added_bytes=0)

    def with_layers(self, stand_ins: Mapping[str, Layer]) -> "Manifest":
        """With another layer in the place of each, by its id."""

        def swapped(layers: Layers) -> Layers:
            return tuple(stand_ins[layer.id] for layer in layers)

        manifest = self.with_chains(swapped)
        drives = tuple(drive.model_copy(update={"image": swapped(drive.image)}) for drive in manifest.drives)
        if memory := manifest.memory:
            platform = memory.platform.model_copy(update={"tools": swapped(memory.platform.tools)})
            base = stand_ins.get(memory.base_id or "")
            memory = memory.model_copy(update={"platform": platform, "base_id": base and base.id})
        return manifest.changed(image=swapped(self.image), drives=drives, memory=memory)

    def with_chains(self, change: Callable[[Layers], Layers]) -> "Manifest":
        """With `change` applied to the memory's layers, to what has been written to each disk, and to its origin."""
        memory = self.memory and self.memory.model_copy(update={"layers": change(self.memory.layers)})
        drives = tuple(drive.model_copy(update={"changes": change(drive.changes)}) for drive in self.drives)
        origin = self.origin and self.origin.model_copy(update={"disk": change(self.origin.disk)})
        return self.changed(changes=change(self.changes), drives=drives, memory=memory, origin=origin)
