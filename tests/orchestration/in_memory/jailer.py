"""A jailer whose jails are lists of binds. A VMM sees only those that its supervisor has been given."""

from pathlib import Path

from agentenv_host.plugin.jailer import Jailer, ManagedJail
from agentenv_host.plugin.supervisor import Bind, Confinement, Program
from tests.orchestration.in_memory.calls import call_of
from tests.orchestration.in_memory.network import namespace_path
from tests.orchestration.in_memory.supervisor import FIRST_UID, InMemorySupervisor


class InMemoryJail(ManagedJail):
    def __init__(self, host, slot, unit):
        self._host = host
        self._slot = slot
        self._unit = unit
        self._supervisor = InMemorySupervisor(host)

    def create(self, network_namespace, limits):
        host, slot = self._host, self._slot
        host.calls.stop_if_dead()
        host.require(slot not in host.jails, f"slot {slot} has a jail already")
        host.require(slot in host.networks and network_namespace == namespace_path(slot), f"slot {slot} has no network")
        host.jails[slot], self._limits = [], limits

    def expose(self, source, target, *, writable=False):
        self._host.require(self._slot in self._host.jails, f"slot {self._slot} has no jail")
        self._host.jails[self._slot].append(Bind(source, target, writable))

    @call_of("jail", OSError)
    def expose_all(self, files, *, only_block_devices=False):
        for file in () if only_block_devices else files:
            self.expose(file.source, file.target, writable=file.writable)

    async def apply_changes(self, limits):
        self._limits = limits
        if self.started:
            await self._supervisor.amend(self._unit, self._confinement())

    @call_of("jail", OSError)
    def wipe(self):
        self._delete()

    @call_of("jail", OSError)
    def remove(self):
        self._delete()

    def _delete(self):
        self._host.require(not self._host.vmm_in(self._slot), f"the jail of slot {self._slot} is removed under its VMM")
        self._host.jails.pop(self._slot, None)

    async def run(self, argv):
        self.process = await self._supervisor.run(Program(self._unit, "VMM", argv, confinement=self._confinement()))

    def _confinement(self):
        binds, namespace = tuple(self._host.jails[self._slot]), namespace_path(self._slot)
        return Confinement(Path("/"), FIRST_UID + self._slot, namespace, binds, (), (), self._limits)

    @property
    def started(self):
        return hasattr(self, "process")

    @property
    def pid(self):
        return self.process.pid

    def _no_files(self, *_):
        raise NotImplementedError("the in-memory VMM has no sockets or files")

    connect = put = take = discard = scratch_file = _no_files


class InMemoryJailer(Jailer):
    name = "in-memory"

    def __init__(self, host):
        self._host = host

    def uid_of(self, slot):
        return FIRST_UID + slot

    def jail_of(self, slot, unit, vm_id):
        return InMemoryJail(self._host, slot, unit)
