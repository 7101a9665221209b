"""The plugin's entry point. It is not the package itself, so that the block server imports none of the agent."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.storage import BlockStorage
from agentenv_plugins.ublk_overlaybd.storage import FuseStorage, OverlaybdSettings, UblkStorage


@hookimpl
def agentenv_settings() -> type[Settings]:
    return OverlaybdSettings


@hookimpl
def agentenv_storage(host: Host) -> Sequence[BlockStorage]:
    return [UblkStorage(host), FuseStorage(host)]
