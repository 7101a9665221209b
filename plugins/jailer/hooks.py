"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.jailer import Jailer
from agentenv_plugins.jailer.jail import PrivateRoots

AGENTENV_API = 2


@hookimpl
def agentenv_jailer(host: Host) -> Sequence[Jailer]:
    return [PrivateRoots(host)]
