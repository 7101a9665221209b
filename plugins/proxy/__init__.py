"""The reverse proxy: streams HTTP, server-sent events and WebSockets between clients and guests.

Every request takes one path. `relay` reads it from a `connection` and finds its `target`, and an `exchange` forwards it
over an upstream connection from `pools`. For a small request that path starts no task and arms no timer, which makes it
fast.
"""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.proxy import Proxy
from agentenv_plugins.proxy.provider import HttpProxy


@hookimpl
def agentenv_proxy() -> Sequence[Proxy]:
    return [HttpProxy()]
