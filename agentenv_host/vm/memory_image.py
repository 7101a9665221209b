"""Which image a restored VM maps: its snapshot's own, or that of the snapshot's base with a patch.

VMs share only the pages of one image. A patch lets a VM share with its template's clones, but is private to each VM
that gets it. So it is used where the copies for all of the snapshot's VMs together are small.
"""

from dataclasses import dataclass

from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.plugin.storage import BlockStorage, Layers
from agentenv_host.state.metrics import phase
from agentenv_host.vm.spec import VmSpec


@dataclass(frozen=True)
class MemoryImage:
    snapshot: Snapshot
    layers: Layers
    """What the VMM maps."""
    patch: MemoryPatch | None = None

    @classmethod
    def whole(cls, snapshot: Snapshot) -> "MemoryImage":
        return cls(snapshot, snapshot.manifest.memory_layers)

    @property
    def key(self) -> str:
        """The same for a base as for the snapshot that it was, which need not exist any more."""
        return " ".join(layer.id for layer in self.layers)


async def choose_image(spec: VmSpec, snapshot: Snapshot, storage: BlockStorage, limit_bytes: int) -> MemoryImage:
    manifest = snapshot.manifest
    clones = 1 if manifest.is_capture_of(spec.identity.vm_id) else spec.clones
    if clones and limit_bytes and manifest.memory and (base := manifest.memory.base):
        with phase("patch"):
            if patch := await storage.read_patch(manifest.memory_layers[len(base) :], limit_bytes // clones):
                return MemoryImage(snapshot, base, patch)
    return MemoryImage.whole(snapshot)
