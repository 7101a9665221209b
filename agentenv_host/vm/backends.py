"""The providers that a VM is made of."""

from dataclasses import dataclass

from agentenv_host.plugin.jailer import Jailer, ManagedJail
from agentenv_host.plugin.manifest import Platform
from agentenv_host.plugin.network import Networking
from agentenv_host.plugin.network_extension import Egress
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.plugin.supervisor import Supervisor
from agentenv_host.plugin.vmm import Vmm
from agentenv_host.vm.network_extensions import NetworkExtensions
from agentenv_host.vm.slots import Slot


@dataclass(frozen=True)
class Backends:
    supervisor: Supervisor
    jailer: Jailer
    vmm: Vmm
    storage: BlockStorage
    network: Networking
    extensions: NetworkExtensions

    def vmm_for(self, platform: Platform) -> Vmm:
        """The version that made it, if the provider has kept that, and without the CPU template if it had none."""
        provider = self.vmm.other_versions().get(platform.vmm.version, self.vmm)
        return plain if (plain := provider.without_cpu_template()).identity() == platform.vmm else provider

    async def set_egress(self, slot: Slot, egress: Egress) -> None:
        if egress.diversion:
            await self.network.divert(slot.number, egress.policy, egress.diversion)
        else:
            await self.network.set_policy(slot.number, egress.policy)

    def jail_of(self, slot: Slot) -> ManagedJail:
        return self.jailer.jail_of(slot.number, slot.unit, slot.vm_id)
