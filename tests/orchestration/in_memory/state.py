"""All that a host holds outside the agent's process and its database."""

import itertools

from agentenv_host.vm.host_usage import HostReading
from tests.orchestration.in_memory.calls import Calls

GIB = 1 << 30
MEMORY_BYTES = 100 * GIB
VMM_PRIVATE_BYTES = 16 << 20


class MisuseError(AssertionError):
    """The agent has broken a rule of a provider's interface."""


class HostState:
    def __init__(self):
        self.calls = Calls()
        self.numbers = itertools.count(1)
        self.units = {}
        """Processes by name. One that has ended keeps its name until the supervisor is told to end it."""
        self.layers = {}
        self.damaged_layers = set()
        """The ids of those that cannot be opened."""
        self.vmm_versions = ["1"]
        """Those that are installed. New VMs get the last."""
        self.processor = None
        self.uppers = {}
        """By id: the slot, the device, and what that held when the upper layer began."""
        # By slot.
        self.jails = {}
        self.networks = {}
        self.spoiled_networks = set()
        """Those that cannot be wiped."""
        self.devices = {}
        self.disk_faults = {}
        self.handles = set()
        """What the agent's process has open: connections to VMMs and to envds, and the pages of captures."""
        self.other_bytes = 0
        """Memory that is used by something other than VMMs."""
        self.disk_free = 1000 * GIB
        self.misuses = []

    def require(self, condition, misuse):
        """The misuse is also kept, since the agent may catch the error."""
        if not condition:
            self.misuses.append(misuse)
            raise MisuseError(misuse)

    def live_vmms(self):
        return [process for process in self.units.values() if not process.has_ended]

    def vmm_in(self, slot):
        return next((process for process in self.live_vmms() if process.slot == slot), None)

    def reading(self):
        available = MEMORY_BYTES - self.other_bytes - VMM_PRIVATE_BYTES * len(self.live_vmms())
        return HostReading(MEMORY_BYTES, available, 1000 * GIB, self.disk_free)

    def private_bytes(self, pid):
        return sum(VMM_PRIVATE_BYTES + process.more_bytes for process in self.live_vmms() if process.pid == pid)

    def cpu_seconds(self, pid):
        return sum(process.cpu_s for process in self.live_vmms() if process.pid == pid)

    def power_off(self):
        """Only the layers last, the upper ones too."""
        for device in {device for devices in self.devices.values() for device in devices}:
            device.close()
        for table in (self.units, self.jails, self.networks, self.devices, self.disk_faults, self.handles):
            table.clear()
