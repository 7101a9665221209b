"""Proxying: streams HTTP, server-sent events and WebSockets between clients and guests."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.proxy import Proxy
from agentenv_plugins.proxy.relay import HttpProxy


@hookimpl
def agentenv_proxy() -> Sequence[Proxy]:
    return [HttpProxy()]
