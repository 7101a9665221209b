"""The proxy provider: carries clients' traffic to guests, on the API's own port."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from aiohttp import ClientSession, web

from agentenv_host.plugin.provider import Provider

PEER_HEADER = "Agentenv-Peer"
"""Shows that a request comes from another node. A proxy must never let it reach a guest."""


@dataclass(frozen=True)
class Route:
    """The way to one VM. It ends with that VM, so no connection is ever reused for another."""

    session: ClientSession
    """Reaches the guest at GUEST_ADDRESS. It keeps no cookies, decodes nothing and has no timeout."""
    ended: asyncio.Future[str]
    """Resolves, to a sentence for the client, as the VM stops. A stopped VM closes no connection itself."""


@dataclass(frozen=True)
class Peer:
    """The way to another node, for one request."""

    route: Route
    """Its session reaches `url`, and it ends if that node is lost."""
    url: str
    proof: str
    """For PEER_HEADER."""


@dataclass(frozen=True)
class Ingress:
    """The terms on which a sandbox's ports are reached. envd's port has its own token instead."""

    traffic_token: str | None = None
    """What a request must carry, if the ports are private."""
    host_mask: str | None = None
    """The Host header that the guest sees, with ${PORT} standing for the port."""


class Router(ABC):
    """The proxy's view of the sandboxes. An unknown id raises NotFoundError."""

    @abstractmethod
    async def ingress(self, sandbox_id: str) -> Ingress: ...

    @abstractmethod
    def route(self, sandbox_id: str) -> AbstractAsyncContextManager[Route]:
        """For the length of one request, during which the sandbox is not idle.

        It may wake or resume the sandbox, so check `ingress` first. A paused one is not found.
        """

    @abstractmethod
    def access_tokens(self) -> Iterator[tuple[str, str]]:
        """Each sandbox's id and envd token. A signed URL names its sandbox in no other way."""


class Proxy(Provider, ABC):
    @abstractmethod
    def claims(self, request: web.Request) -> bool:
        """Whether the request is for a guest. Those skip the API and its key."""

    @abstractmethod
    async def relay(self, request: web.Request, router: Router) -> web.StreamResponse:
        """Answers 403 without a needed traffic token, and 502 for an absent sandbox or a closed port.

        No guest may see the API key.
        """

    @abstractmethod
    def sandbox_of(self, request: web.Request, router: Router) -> str | None:
        """Of a request that it claims. None for a signed URL that none of the router's sandboxes has signed."""

    @abstractmethod
    async def forward(self, request: web.Request, peer: Peer) -> web.StreamResponse:
        """Pass any request on to another node as it is, but for the API key. If that is out of reach, answer 503."""
