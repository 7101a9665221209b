"""A supervisor whose processes are objects."""

import asyncio

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.supervisor import Exit, Line, Process, Supervisor
from tests.orchestration.in_memory.calls import call_of

FIRST_UID = 100_000
LAST_OUTPUT = "the last line of the console"


class InMemoryProcess(Process):
    def __init__(self, pid, confinement):
        self.pid = pid
        self.slot = confinement.uid - FIRST_UID
        self.confinement = confinement
        self.first_name = None
        """If it is listed under an alias."""
        self.guest = self.memory_image = None
        self.cpu_s = self.more_bytes = 0
        self.exit = None
        self._waiters = []

    @property
    def has_ended(self):
        return self.exit is not None

    async def wait(self):
        """Not on an Event, which belongs to the event loop of one agent."""
        if not self.has_ended:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)

    def die(self, exit):
        self.exit = self.exit or exit
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


class InMemorySupervisor(Supervisor):
    name = "in-memory"
    has_aliases = True

    def __init__(self, host):
        self._host = host

    @call_of("supervisor")
    def run(self, program):
        host, process = self._host, InMemoryProcess(next(self._host.numbers), program.confinement)
        host.require(program.name not in host.units, f"the name {program.name} is in use")
        host.require(not host.vmm_in(process.slot), f"slot {process.slot} has a VMM already")
        host.units[program.name] = process
        return process

    @call_of("supervisor")
    def add_alias(self, name, alias, process, sandbox_id):
        self._host.require(alias not in self._host.units, f"the name {alias} is in use")
        self._host.require(self._host.units[name] is process and not process.first_name, f"{name} is another's")
        process.first_name, self._host.units[alias] = name, self._host.units.pop(name)

    @call_of("supervisor")
    def amend(self, name, confinement):
        if not (process := self._live(name)):
            raise HostError(f"{name} has ended")
        process.confinement = confinement

    @call_of("supervisor")
    def find(self, name):
        return self._live(name)

    @call_of("supervisor")
    def is_wanted(self, name):
        return bool(self._live(name))

    @call_of("supervisor")
    def output(self, name):
        return [Line(0, LAST_OUTPUT)] if name in self._host.units else []

    @call_of("supervisor")
    def exit_of(self, name):
        self._host.require(not self._live(name), f"{name} still runs, so it has no exit")
        return self._host.units[name].exit if name in self._host.units else Exit("unknown")

    @call_of("supervisor")
    def end(self, name):
        if process := self._host.units.pop(self._listed(name), None):
            process.die(Exit("stopped"))

    def _live(self, name):
        process = self._host.units.get(self._listed(name))
        return process if process and not process.has_ended else None

    def _listed(self, name):
        return next((alias for alias, process in self._host.units.items() if process.first_name == name), name)
