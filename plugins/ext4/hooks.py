"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_plugins.ext4.provider import Ext4
from agentenv_plugins.ext4.settings import Ext4Settings

AGENTENV_API = 2


@hookimpl
def agentenv_settings() -> type[Settings]:
    return Ext4Settings


@hookimpl
def agentenv_filesystem(host: Host) -> Sequence[Filesystem]:
    return [Ext4(host.settings(Ext4Settings), host.timeout_scale)]
