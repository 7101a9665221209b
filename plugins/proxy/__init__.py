"""The reverse proxy: streams HTTP, server-sent events and WebSockets between clients and guests.

Every request takes one path. A `relay` reads it from a `connection` and finds its `target`, and an `exchange` forwards
it over an upstream connection from `pools`. For a small request that path starts no task, which makes it fast.

That path runs in two kinds of process, which pass clients' connections to each other over a `channel`:

- The agent accepts, and serves the API, other nodes and TLS: `provider`, `agent_relay`, `workers`, `worker_link`.
- A `worker` serves the guests of this node: `worker_relay`, `agent_link`, `leases`.

Each worker imports this module, so the hooks import the agent's side only when they are called.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from agentenv_host.plugin.host import Host, Settings
    from agentenv_host.plugin.proxy import Proxy

hookimpl = pluggy.HookimplMarker("agentenv")


@hookimpl
def agentenv_settings() -> "type[Settings]":
    from agentenv_plugins.proxy.settings import ProxySettings

    return ProxySettings


@hookimpl
def agentenv_proxy(host: "Host") -> "Sequence[Proxy]":
    from agentenv_plugins.proxy.provider import HttpProxy

    return [HttpProxy(host)]
