"""What a VM is to be started from, and how."""

from dataclasses import dataclass, field

from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.plugin.startup import Starter
from agentenv_host.vm.envd_client import Identity
from agentenv_host.vm.network_extensions import ByExtension


@dataclass(frozen=True)
class VmSpec:
    identity: Identity
    snapshot: Snapshot
    size: Size
    egress: EgressPolicy | None
    """Without it the guest has no way out."""
    boot: bool = False
    """From the snapshot's disk, even if that has memory."""
    memory_from: Snapshot | None = None
    """A capture to restore with the snapshot's disks. Its guest is then told of the disks that it lacks."""
    rootless: bool = False
    """Boot as far as envd, and mount no disk."""
    starter: Starter | None = None
    network: ByExtension = field(default_factory=dict)
    team: str = field(default_factory=lambda: current_caller().team)
    """In whose queue it waits for room."""
    kept_paths: tuple[str, ...] = ()
    """Of the drives whose writes are to outlive the VM."""
    clones: int | None = None
    """How many VMs will ever start from the snapshot, if that is known."""

    @property
    def has_been_used(self) -> bool:
        """Whether a guest has run on its disks before, and so may have left them, or its memory, broken."""
        return bool(self.snapshot.manifest.memory or self.snapshot.manifest.changes)

    @property
    def restored(self) -> Snapshot | None:
        """The snapshot whose memory it starts with. None for a boot."""
        return self.memory_from or (self.snapshot if self.snapshot.manifest.memory and not self.boot else None)
