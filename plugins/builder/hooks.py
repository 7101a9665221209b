"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.builder import Builder
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host
from agentenv_plugins.builder.provider import TemplateBuilder

AGENTENV_API = 2


@hookimpl
def agentenv_builder(host: Host) -> Sequence[Builder]:
    return [TemplateBuilder(host)]
