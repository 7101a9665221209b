"""A sandbox that lives as long as the process that made it, and not much longer."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from e2b import AsyncSandbox, ConnectionConfig

from agentenv_client.agent import Agent, path_of
from agentenv_client.creation import handle_of
from agentenv_client.errors import AgentenvError, RefusedError
from agentenv_client.templates import Size

log = logging.getLogger(__name__)

LEASE_S = 900
RENEWAL_INTERVAL_S = 60
REQUEST_TIMEOUT_S = 600


@dataclass(frozen=True)
class Network:
    allowed: tuple[str, ...] | None = None
    """Domain names, addresses and CIDR blocks, which may be none. None is all of the internet."""

    def fields(self) -> dict[str, list[str]]:
        return {} if self.allowed is None else {"allowOut": list(self.allowed), "denyOut": ["0.0.0.0/0"]}


class LeasedSandbox:
    def __init__(self, agent: Agent, sdk: AsyncSandbox) -> None:
        self.sdk = sdk
        self._agent = agent
        self._path = path_of("sandboxes", sdk.sandbox_id)
        self._renewal = asyncio.create_task(self._renew_forever())

    @classmethod
    async def create(
        cls,
        agent: Agent,
        template: str,
        size: Size,
        *,
        network: Network,
        environment: Mapping[str, str],
        metadata: Mapping[str, str],
    ) -> Self:
        """If this is cancelled, a sandbox that it has made ends with its lease."""
        body = {"templateID": template, "timeout": LEASE_S, "network": network.fields(), **size.fields()}
        body |= {"envVars": environment, "metadata": metadata}
        made = await agent.call("POST", "/v2/sandboxes", body)
        config = ConnectionConfig(
            api_url=agent.url,
            sandbox_url=agent.url,
            api_key=agent.api_key,
            debug=False,
            request_timeout=REQUEST_TIMEOUT_S,
        )
        return cls(agent, handle_of(AsyncSandbox, made, config))

    async def set_network(self, network: Network) -> None:
        await self._agent.call("PUT", f"{self._path}/network", network.fields())

    async def kill(self) -> None:
        self._renewal.cancel()
        try:
            await self._agent.call("DELETE", self._path)
        except RefusedError as error:
            if error.status != 404:  # it has ended already
                raise

    async def _renew_forever(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_INTERVAL_S)
            try:
                await self._agent.call("POST", f"{self._path}/timeout", {"timeout": LEASE_S})
            except AgentenvError as error:
                log.warning("Cannot extend the life of sandbox %s: %s", self.sdk.sandbox_id, error)
