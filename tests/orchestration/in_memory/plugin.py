"""The plugin that offers the in-memory providers, and reviews every sandbox."""

from contextlib import nullcontext

from agentenv_host.plugin.errors import DeniedError, InvalidError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.provider import Provider
from tests.orchestration.in_memory.density import InMemoryDensity
from tests.orchestration.in_memory.jailer import InMemoryJailer
from tests.orchestration.in_memory.network import InMemoryNetworking
from tests.orchestration.in_memory.storage import InMemoryStorage
from tests.orchestration.in_memory.supervisor import InMemorySupervisor
from tests.orchestration.in_memory.vmm import InMemoryVmm

VETOED = {"vetoed": "yes"}
"""The metadata of a create that the review denies."""


class Placeholder(Provider):
    """For the kinds that no operation on a sandbox needs. It has only what the agent calls in any case."""

    name = "placeholder"

    def __init__(self, host):
        pass

    def serving(self, services):
        return nullcontext(())

    async def delete_unused(self):
        pass

    def check_reference(self, reference):
        raise InvalidError("this host has no images")


PROVIDERS = {
    "supervisor": InMemorySupervisor,
    "jailer": InMemoryJailer,
    "vmm": InMemoryVmm,
    "storage": InMemoryStorage,
    "network": InMemoryNetworking,
    "density": InMemoryDensity,
    **dict.fromkeys(("proxy", "images", "filesystem", "guest", "builder"), Placeholder),
}


def _offering(provider, state):
    return hookimpl(lambda: [provider(state)])


class InMemoryPlugin:
    def __init__(self, state):
        self.proposals = []
        self.denies_all = False
        for kind, provider in PROVIDERS.items():
            setattr(self, f"agentenv_{kind}", _offering(provider, state))

    @hookimpl
    def agentenv_review(self, proposal):
        self.proposals.append(proposal)
        if self.denies_all or proposal.metadata == VETOED:
            raise DeniedError("the review has denied it")
