"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.hooks import hookimpl
from agentenv_plugins.ext4.provider import Ext4

AGENTENV_API = 2


@hookimpl
def agentenv_filesystem() -> Sequence[Filesystem]:
    return [Ext4()]
