"""The hook specs. A plugin is a module of `@hookimpl` functions, named in the `agentenv` entry point group.

pluggy never awaits, so hooks are synchronous and cheap. They return providers, whose methods do the work.
"""

from collections.abc import Sequence

import pluggy

from agentenv_host.plugin.density import Density
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.images import ImageSource
from agentenv_host.plugin.network import Networking
from agentenv_host.plugin.proxy import Proxy
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.plugin.vmm import Vmm

PROJECT = "agentenv"

hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def agentenv_settings() -> type[Settings]:
    """Claim a table of the configuration file. Read it back with `host.settings`."""
    raise NotImplementedError


@hookspec
def agentenv_vmm(host: Host) -> Sequence[Vmm]:
    """Offer ways to run a VM."""
    raise NotImplementedError


@hookspec
def agentenv_storage(host: Host) -> Sequence[BlockStorage]:
    """Offer ways to keep layers and present them as disks and memory images."""
    raise NotImplementedError


@hookspec
def agentenv_images(host: Host) -> Sequence[ImageSource]:
    """Offer ways to read and write images."""
    raise NotImplementedError


@hookspec
def agentenv_network(host: Host) -> Sequence[Networking]:
    """Offer ways to connect a guest."""
    raise NotImplementedError


@hookspec
def agentenv_density(host: Host) -> Sequence[Density]:
    """Offer ways to take memory back from guests."""
    raise NotImplementedError


@hookspec
def agentenv_proxy(host: Host) -> Sequence[Proxy]:
    """Offer ways to carry clients' traffic to guests."""
    raise NotImplementedError
