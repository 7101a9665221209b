"""The proxy provider: takes every connection to the agent's ports, and carries each request to a guest or the API."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from agentenv_host.plugin.provider import Provider

if TYPE_CHECKING:  # a proxy's workers would load pydantic and aiohttp for it
    from agentenv_host.plugin.network_extension import NetworkExtension

PEER_HEADER = "Agentenv-Peer"
"""Shows that a request comes from another node. A proxy must never let it reach a guest."""

IDLE_CONNECTION_S = 3600
"""How long a client's is kept. Far above the SDKs' 300, since they do not repeat a request that finds it closed."""
MAX_HEADERS = 128

ProtocolFactory = Callable[[], asyncio.Protocol]


@dataclass(frozen=True)
class Route:
    """The way to one VM. It ends with that VM, and so must every connection that was made by it."""

    open_socket: Callable[[], socket.socket]
    """Gives a TCP socket, not yet connected, for which GUEST_ADDRESS is this guest."""
    ended: asyncio.Future[str]
    """Resolves, to a sentence for the client, as the VM stops. A stopped VM closes no connection itself."""


@dataclass(frozen=True)
class Peer:
    """The way to another node. A connection may be kept for later requests with the same `url` and `ended`."""

    url: str
    connect: Callable[[asyncio.Protocol], Awaitable[None]]
    """Gives the protocol a connection to that node, or raises OSError."""
    ended: asyncio.Future[str]
    """Resolves, to a sentence for the client, if that node is lost."""
    proof: str
    """For PEER_HEADER. It holds for one method and path."""


@dataclass(frozen=True)
class Ingress:
    """The terms on which a sandbox's ports are reached. envd's port has its own token instead."""

    traffic_token: str | None = None
    """What a request must carry, if the ports are private."""
    host_mask: str | None = None
    """The Host header that the guest sees, with ${PORT} standing for the port."""


class Router(ABC):
    """The proxy's view of the sandboxes. An unknown id raises NotFoundError.

    A `path` is a request's, with its query, exactly as the client encoded them.
    """

    @abstractmethod
    def signer(self, method: str, path: str) -> str | None:
        """The sandbox of this node whose token has signed that URL. A signed URL names its sandbox in no other way."""

    @abstractmethod
    async def peer_for(self, sandbox_id: str | None, method: str, path: str, proof: str) -> Peer | None:
        """The other node that a request for a guest must go to, if any. Ask before `ingress` and `route`.

        `sandbox_id` is None for a signed URL without a `signer`, and `proof` is the request's PEER_HEADER or empty.
        """

    @abstractmethod
    async def ingress(self, sandbox_id: str) -> Ingress: ...

    @abstractmethod
    def route(self, sandbox_id: str) -> AbstractAsyncContextManager[Route]:
        """For the length of one request, during which the sandbox is not idle.

        It may wake or resume the sandbox, so check `ingress` first. A paused one is not found.
        """

    def next_transition(self, sandbox_id: str) -> asyncio.Future[None] | None:
        """Until it resolves, more requests may share a route that is held. None if `route` might wait, wake or fail."""
        return None

    def network_fields(self, sandbox_id: str, extension: str) -> Mapping[str, Any]:
        """What that one of the proxy's `network_extensions` has kept of the sandbox. Ask while its route is held."""
        return {}


class Proxy(Provider, ABC):
    def network_extensions(self) -> "Sequence[NetworkExtension]":
        """The owners of the fields of `network` that only this proxy honours."""
        return ()

    @abstractmethod
    def serving(self, router: Router, api: ProtocolFactory) -> AbstractAsyncContextManager[ProtocolFactory]:
        """Gives what makes the protocol for each client's connection, behind any TLS. On exit it ends or leaves them.

        Each request of a connection goes its own way:

        - To a guest, without the API key, PEER_HEADER, envd's control header or the traffic token. The answer is 403
          without a needed traffic token, and 502 for an absent sandbox or a closed port.
        - To a peer, as it is but for the API key and the proof. The answer is 503 if the peer is out of reach.
        - If it names no sandbox, to a protocol from `api`, which speaks HTTP/1.1 and checks the key. Its transport
          must tell of the client's in `get_extra_info`, and must close when the client leaves.
        """
