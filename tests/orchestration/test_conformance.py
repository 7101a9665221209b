"""The in-memory providers pass the suites that can apply to them, and refuse misuse."""

import pytest

from agentenv_host.plugin.manifest import Drive
from agentenv_host.plugin.storage import Layer
from agentenv_host.testing.density import DensitySuite
from agentenv_host.testing.provider import ProviderSuite
from agentenv_host.testing.storage import StorageSuite
from agentenv_host.vm.envd_client import NewDisks
from agentenv_host.vm.slots import unit_of
from tests.orchestration.in_memory.plugin import PROVIDERS
from tests.orchestration.in_memory.state import HostState, MisuseError
from tests.orchestration.operations import Create

DRIVE = Drive(mount_path="/data", read_only=True, image=())


class OnOneHost:
    @pytest.fixture
    def state(self):
        yield (state := HostState())
        state.power_off()
        assert state.misuses == []

    @pytest.fixture
    def supervisor(self, state):
        return PROVIDERS["supervisor"](state)

    @pytest.fixture
    def make_provider(self, state):
        return lambda _: PROVIDERS[self.kind](state)


class TestStorage(OnOneHost, StorageSuite):
    kind = "storage"


class TestDensity(OnOneHost, DensitySuite):
    kind = "density"


class TestTheRest(OnOneHost, ProviderSuite):
    @pytest.fixture(params=sorted(PROVIDERS.keys() - {"storage", "density"}))
    def make_provider(self, request, state):
        return lambda _: PROVIDERS[request.param](state)


async def run_under_its_name(providers, vm):
    jail = providers.jailer.jail_of(1, unit_of(vm.slot.vm_id), vm.slot.vm_id)
    jail.create(await providers.network.attach(1, 0), None)
    try:
        await jail.run(["vmm"])
    finally:
        await jail.remove()
        await providers.network.release(1)


async def ask_while_frozen(providers, vm):
    await vm.vmm.freeze()
    try:
        await vm.envd.sync()
    finally:
        await vm.vmm.thaw()


MISUSES = {
    "is in use": run_under_its_name,
    "a frozen guest is asked": ask_while_frozen,
    "disks of slot 0 are released under": lambda providers, vm: providers.storage.release(0),
    "network of slot 0 is released under": lambda providers, vm: providers.network.release(0),
    "jail of slot 0 is removed under": lambda providers, vm: providers.jailer.jail_of(0, "", "").remove(),
    "are missing": lambda providers, vm: providers.storage.attach_disk(1, 0, (Layer("absent", 0),)),
    "captured while it runs": lambda providers, vm: vm.vmm.capture(previous_lost=False),
    "root size that it is never told": lambda providers, vm: vm.envd.greet(None, NewDisks(2, {})),
    "device 1 is empty": lambda providers, vm: vm.envd.greet(None, NewDisks(1, {1: DRIVE})),
    "has /prepare": lambda providers, vm: vm.envd.prepare((), None),
    "switched while its guest runs": lambda providers, vm: providers.storage.switch_disk(0, 0),
}


@pytest.mark.parametrize("complaint", MISUSES)
def test_a_misuse_fails_the_test_even_if_the_agent_catches_the_error(sim, complaint):
    async def misuse():
        with pytest.raises(MisuseError, match=complaint):
            await MISUSES[complaint](sim.agent.providers, vm)

    sim.do(Create(boot=True))
    ((_, vm),) = sim.agent.node.registry.with_vms()
    with pytest.raises(AssertionError, match="has misused a provider"):
        sim.run(misuse)
    assert complaint in sim.host.misuses.pop()
