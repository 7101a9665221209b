"""The plugin that offers the in-memory providers, and reviews every sandbox."""

import os
from unittest import mock

from agentenv_host.plugin.errors import DeniedError, InvalidError
from agentenv_host.plugin.file_tree import FileTree
from agentenv_host.plugin.guest import GuestFiles
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.provider import Provider
from agentenv_plugins.builder.hooks import agentenv_builder
from tests.orchestration.in_memory.density import InMemoryDensity
from tests.orchestration.in_memory.guest import KERNEL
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

    def network_extensions(self):
        return ()

    def check_reference(self, reference):
        raise InvalidError("this host has no images")


class BlankFilesystem(Placeholder):
    version = 1

    def make_image(self, path, size_bytes):
        os.truncate(path, size_bytes)

    def files(self, disk):
        return mock.AsyncMock(FileTree)


class TextGuest(Placeholder):
    """Its kernel is a line of text, which says how the guest behaves."""

    def guest_digest(self):
        return "latest"

    def base_digest(self):
        return "base"

    def build_guest(self, cache, filesystem, report):
        cache.mkdir()
        (file := cache / "guest").write_text(KERNEL)
        return GuestFiles(kernel=file, initramfs=file, tools_image=file)


PROVIDERS = {
    "supervisor": InMemorySupervisor,
    "jailer": InMemoryJailer,
    "vmm": InMemoryVmm,
    "storage": InMemoryStorage,
    "network": InMemoryNetworking,
    "density": InMemoryDensity,
    "filesystem": BlankFilesystem,
    "guest": TextGuest,
    "proxy": Placeholder,
    "images": Placeholder,
}


def _offering(provider, state):
    return hookimpl(lambda: [provider(state)])


class InMemoryPlugin:
    def __init__(self, state):
        self.proposals = []
        self.denies_all = False
        self.agentenv_builder = agentenv_builder
        for kind, provider in PROVIDERS.items():
            setattr(self, f"agentenv_{kind}", _offering(provider, state))

    @hookimpl
    def agentenv_review(self, proposal):
        self.proposals.append(proposal)
        if self.denies_all or proposal.metadata == VETOED:
            raise DeniedError("the review has denied it")
