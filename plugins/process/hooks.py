"""The plugin's entry point."""

import logging
from collections.abc import Sequence

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_host.plugin.startup import Starter, Starting
from agentenv_plugins.process.request import request_in
from agentenv_plugins.process.routes import ProcessRoutes
from agentenv_plugins.process.starter import ProcessStarter

AGENTENV_API = 2

log = logging.getLogger(__name__)


@hookimpl
def agentenv_start(host: Host, starting: Starting) -> Starter | None:
    try:
        request = request_in(starting, host.timeout_scale)
    except InvalidError as error:
        if starting.action != "restart":
            raise
        # The first release took any metadata.
        log.warning("the image's process is not started again: %s", error.message)
        return None
    return ProcessStarter(host, starting, request) if request else None


@hookimpl
def agentenv_operations(host: Host, sandboxes: Sandboxes) -> Sequence[Operation]:
    return operations_of(ProcessRoutes(sandboxes.envd, host.timeout_scale))
