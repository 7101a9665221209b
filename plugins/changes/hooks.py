"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.disks import DiskServices
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_plugins.changes.grading import Graders
from agentenv_plugins.changes.reading import DiskReader
from agentenv_plugins.changes.routes import ChangesRoutes

AGENTENV_API = 2


@hookimpl
def agentenv_operations(host: Host, sandboxes: Sandboxes, disks: DiskServices) -> Sequence[Operation]:
    reader = DiskReader(disks, host.home)
    graders = Graders(sandboxes, disks.guests, reader, host.home)
    return operations_of(ChangesRoutes(disks.guests, reader, graders, disks.platform_files))
