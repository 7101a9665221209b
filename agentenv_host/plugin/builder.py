"""The builder provider, which pulls, imports, builds and pushes templates, and the parts of the core that it uses."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from agentenv_host.plugin.builds import Builds
from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.images import ImageSource
from agentenv_host.plugin.manifest import Manifest, Size, Startup
from agentenv_host.plugin.operations import Operation
from agentenv_host.plugin.provider import Provider, Report
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import BlockStorage, Layers
from agentenv_host.plugin.templates import Template


@dataclass(frozen=True)
class WantedDrive:
    image: str | None
    """None for an empty one."""
    mount_path: str
    read_only: bool
    folder: str
    disk_mib: int | None
    layers: Layers = ()
    """If it has them, `image` is only what they are called."""


@dataclass(frozen=True)
class Disks:
    """The size of the root disk and the extra drives that a create asks for."""

    disk_mib: int | None = None
    drives: tuple[WantedDrive, ...] = ()


class Names(Protocol):
    """They are the current caller's team's, and then other teams' public ones."""

    async def find(self, reference: str) -> Template | None: ...
    async def get(self, reference: str) -> Template: ...
    async def tags(self, name: str) -> list[Template]: ...
    async def is_all_pulled(self, name: str) -> bool: ...
    async def check_free_for_image(self, reference: str) -> None: ...
    async def set_public(self, name: str, public: bool) -> Template: ...
    async def delete_tags(self, name: str, tags: Sequence[str]) -> None: ...
    async def page(self, *, of_sandboxes: bool, after: tuple[float, str] | None, limit: int) -> list[Template]: ...
    async def assign(self, template: Template, more_tags: Sequence[str] = ()) -> None: ...


class Resolver(Protocol):
    def size(
        self, cpu_count: int | None = None, memory_mib: int | None = None, *, usual: Size | None = None
    ) -> Size: ...
    async def manifest_of(self, template: Template) -> Manifest | None: ...
    async def find(self, reference: str, lease: Lease) -> tuple[Template, Snapshot]: ...
    async def disk_of(self, reference: str, lease: Lease, *, any_name: bool = True) -> Snapshot: ...


class BuildVm(Protocol):
    async def execute(self, command: Command, on_output: Callable[[bytes], None]) -> int: ...
    async def capture_disk(self) -> Snapshot: ...


class BuildVms(Protocol):
    def slot_without_vm(self) -> AbstractAsyncContextManager[int]: ...
    def vm(
        self, start: Snapshot, size: Size, lease: Lease, *, online: bool
    ) -> AbstractAsyncContextManager[BuildVm]: ...


class WarmSnapshots(Protocol):
    async def find(self, image: Snapshot, size: Size, lease: Lease) -> Snapshot | None: ...
    async def of(self, image: Snapshot, size: Size, lease: Lease, say: Report) -> Snapshot: ...
    async def prepare(self, image: Snapshot, size: Size, lease: Lease, say: Report) -> None: ...


class JobTable(Protocol):
    def timing(self) -> AbstractContextManager[None]: ...
    async def save(self, job_id: str, template: str, created_at: float, made: Snapshot | None, report: str) -> None: ...
    async def reports(
        self, *, job_id: str = "", template: str = "", unpublished: bool = False, after: tuple[float, str] | None = None
    ) -> list[tuple[str, bool]]: ...


@dataclass(frozen=True)
class BuilderServices:
    """The classes in `agentenv_host.templates` that implement these protocols document their methods."""

    node_id: str
    storage: BlockStorage
    images: ImageSource
    filesystem: Filesystem
    lease: Callable[[], AbstractAsyncContextManager[Lease]]
    names: Names
    resolver: Resolver
    vms: BuildVms
    warm: WarmSnapshots
    jobs: JobTable
    check_build: Callable[[Size], Awaitable[None]]
    """Raises if the quotas of the current caller's team do not allow a build with a VM of that size."""


class Builder(Provider, ABC):
    @abstractmethod
    def serving(self, services: BuilderServices) -> AbstractAsyncContextManager[Sequence[Operation]]:
        """Gives its routes. The other methods are called only inside the block, whose end cancels its jobs."""

    @abstractmethod
    def builds(self) -> Builds:
        """For the plugins that add a kind of build."""

    @abstractmethod
    async def names_an_image(self, reference: str) -> bool:
        """Whether a name that no template has should be pulled, rather than taken for a mistake."""

    @abstractmethod
    async def pull(self, reference: str, lease: Lease) -> Snapshot:
        """Pull an image that a create has named, and make it a template of that name."""

    @abstractmethod
    async def pull_again(self, template: Template, lease: Lease) -> Snapshot:
        """Pull a template's `source`, which has been evicted, and cache it under that key."""

    @abstractmethod
    async def with_disks(self, image: Snapshot, disks: Disks, lease: Lease) -> Snapshot:
        """Its disks with those changes, and without its memory. The guest grows each filesystem to fill its disk."""

    @abstractmethod
    def note_shared_start(self, image: Snapshot, size: Size) -> None:
        """A sandbox is starting on the shared guest. If that happens often, its own capture would pay."""

    @abstractmethod
    async def start_up(self, vm: BuildVm, startup: Startup, user: str, say: Report) -> None:
        """Run a template's start command, and return once its ready command has succeeded."""

    @abstractmethod
    async def delete_unused(self) -> None:
        """For `agentenv gc`: delete its own files that no job is using."""
