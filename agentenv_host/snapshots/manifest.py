"""What a snapshot is made of. This is a stored format. No I/O."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from agentenv_host.plugin.density import Balloon
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.vmm import Machine, VmmIdentity


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Defaults(_Stored):
    """What a command gets unless it asks for something else."""

    user: str
    workdir: str | None = None
    environment: dict[str, str] = {}


class Size(_Stored):
    cpu_count: int
    memory_mib: int

    def with_changes(self, cpu_count: int | None, memory_mib: int | None) -> "Size":
        return Size(cpu_count=cpu_count or self.cpu_count, memory_mib=memory_mib or self.memory_mib)


class Platform(_Stored):
    """What a VM was booted on. Its memory makes sense nowhere else."""

    vmm: VmmIdentity
    balloon: Balloon | None
    guest: str
    """The digest of the kernel and envd that are running in it."""
    tools: Layers

    def machine(self, size: Size) -> Machine:
        return Machine(size.cpu_count, size.memory_mib, self.balloon)


class Memory(_Stored):
    layers: Layers
    platform: Platform


class Manifest(_Stored):
    format: Literal[1] = 1
    layer_format: str
    size: Size
    disk_mib: int
    defaults: Defaults
    image: Layers
    """The disk that the template started with. Many share it, so compaction leaves it alone."""
    changes: Layers = ()
    """What has been written to the disk since."""
    memory: Memory | None = None
    """Without it, the snapshot is booted from its disk."""
    added_bytes: int = 0
    """What its capture stored that its parent had not."""

    @property
    def disk(self) -> Layers:
        return self.image + self.changes

    @property
    def memory_layers(self) -> Layers:
        return self.memory.layers if self.memory else ()

    def layer_ids(self) -> set[str]:
        tools = self.memory.platform.tools if self.memory else ()
        return {layer.id for layer in (*self.disk, *self.memory_layers, *tools)}

    def with_chains(self, changes: Layers, memory_layers: Layers) -> "Manifest":
        memory = self.memory and self.memory.model_copy(update={"layers": memory_layers})
        return self.model_copy(update={"changes": changes, "memory": memory})
