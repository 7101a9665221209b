"""The plugin's entry point."""

from agentenv_host.plugin.access import AccessPolicy, Usage
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.nodes import Nodes
from agentenv_plugins.teams.policy import TeamPolicy
from agentenv_plugins.teams.settings import TeamSettings

AGENTENV_API = 2


@hookimpl
def agentenv_settings() -> type[Settings]:
    return TeamSettings


@hookimpl
def agentenv_access(host: Host, usage: Usage, nodes: Nodes | None) -> AccessPolicy:
    return TeamPolicy(host, usage, nodes)
