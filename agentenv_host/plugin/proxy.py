"""The proxy provider: carries clients' traffic to guests, on the API's own port."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import ClientSession, web

from agentenv_host.plugin.provider import Provider


@dataclass(frozen=True)
class Route:
    """The way to one VM. It ends with that VM, so no connection is ever reused for another."""

    session: ClientSession
    """Reaches the guest at GUEST_ADDRESS. It keeps no cookies, decodes nothing and has no timeout."""
    ended: asyncio.Future[str]
    """Resolves, to a sentence for the client, as the VM stops. A stopped VM closes no connection itself."""


Router = Callable[[str], Awaitable[Route]]
"""Finds the route to a sandbox by id, resuming it if it asked for that. Raises NotFoundError."""


class Proxy(Provider, ABC):
    @abstractmethod
    def claims(self, request: web.Request) -> bool:
        """Whether the request is for a guest. Those skip the API and its key."""

    @abstractmethod
    async def relay(self, request: web.Request, router: Router) -> web.StreamResponse: ...
