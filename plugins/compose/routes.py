"""The route that builds a Compose project."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from agentenv_host.plugin.builds import FREE_DISK_MIB, Builds, Order, Started
from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.operations import Call, CpuCount, DiskMib, MemoryMib, Name, Text, operation
from agentenv_plugins.compose.build import ComposeBuild

DEFAULT_MEMORY_MIB = 2048


def _within_the_tar(files: str) -> str:
    for path in map(PurePosixPath, files.split(":") if files else ()):
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError("each must be a relative path without .., and a colon goes between two")
    return files


class ComposeQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    files: Annotated[Text, AfterValidator(_within_the_tar)] = ""
    """As in COMPOSE_FILE. Without any, Compose looks for its usual names."""
    cpu_count: CpuCount | None = Field(default=None, alias="cpuCount")
    memory_mb: MemoryMib = Field(default=DEFAULT_MEMORY_MIB, alias="memoryMB")
    min_free_disk_mb: DiskMib = Field(default=FREE_DISK_MIB, alias="minFreeDiskMb")
    offline: bool = False
    """Whether the services start without a network."""
    force: bool = False


@dataclass(frozen=True)
class ComposeRoutes:
    _builds: Builds

    @operation("POST", "/templates/compose", status=202, access=Access.TEAM, stores=True)
    async def build(self, call: Call, query: ComposeQuery) -> Started:
        """Start to make a template from the request's body: a plain tar of a folder that has a Compose project."""
        order = Order(query.name, query.cpu_count, query.memory_mb, query.min_free_disk_mb, query.force)
        build = ComposeBuild(query.files.split(":") if query.files else [], query.offline)
        return await self._builds.start(order, call.request.content.iter_any(), build.run, key=repr(build))
