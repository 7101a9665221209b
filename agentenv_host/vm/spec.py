"""What a VM is to be started from, and how."""

from dataclasses import dataclass

from agentenv_host.plugin.manifest import Memory, Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.vm.envd_client import Identity


@dataclass(frozen=True)
class VmSpec:
    identity: Identity
    snapshot: Snapshot
    size: Size
    egress: EgressPolicy | None
    """Without it the guest has no way out."""
    boot: bool = False
    """From the snapshot's disk, even if that has memory."""

    @property
    def memory(self) -> Memory | None:
        """What is restored. None for a boot."""
        return None if self.boot else self.snapshot.manifest.memory
