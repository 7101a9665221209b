"""A network provider that keeps each slot's policy, and carries no packets."""

from pathlib import Path

from agentenv_host.plugin.network import Networking
from tests.orchestration.in_memory.calls import call_of


def namespace_path(slot):
    return Path("namespaces", str(slot))


class InMemoryNetworking(Networking):
    name = "in-memory"

    def __init__(self, host):
        self._host = host

    @call_of("network")
    def attach(self, slot, uid):
        self._host.require(slot not in self._host.networks, f"slot {slot} has a network already")
        self._host.networks[slot] = None
        return namespace_path(slot)

    @call_of("network")
    def set_policy(self, slot, policy):
        self._host.require(slot in self._host.networks, f"slot {slot} has no network to give a policy")
        self._host.networks[slot] = policy

    def open_socket(self, slot):
        """In place of a socket: the VMM that one would lead to, if any."""
        self._host.require(slot in self._host.networks, f"slot {slot} has no network to open a socket in")
        return self._host.vmm_in(slot)

    @call_of("network")
    def wipe(self, slot):
        self._host.require(not self._host.vmm_in(slot), f"the network of slot {slot} is wiped under its VMM")
        return bool(self._host.networks[slot]) and slot not in self._host.spoiled_networks

    @call_of("network")
    def release(self, slot):
        self._host.require(not self._host.vmm_in(slot), f"the network of slot {slot} is released under its VMM")
        self._host.networks.pop(slot, None)
        self._host.spoiled_networks.discard(slot)
