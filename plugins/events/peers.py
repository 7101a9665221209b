"""Calls to the other nodes of a cluster, each of which has its own events and delivers them itself."""

import asyncio
from dataclasses import dataclass
from typing import Any

from agentenv_host.plugin.errors import AgentenvError, UnavailableError
from agentenv_host.plugin.nodes import Nodes

TIMEOUT_S = 10


@dataclass(frozen=True)
class Peers:
    _nodes: Nodes | None
    _timeout_scale: float

    @property
    def me(self) -> str:
        """Empty without a cluster."""
        return self._nodes.me if self._nodes else ""

    def others(self) -> list[str]:
        """Without those that the cluster has given up."""
        nodes = self._nodes
        return [each for each in nodes.ids() if each != nodes.me and not nodes.is_lost(each)] if nodes else []

    async def post(self, node_id: str, path: str, body: object = None) -> Any:
        """For the team of the request under way."""
        assert self._nodes
        try:
            async with asyncio.timeout(TIMEOUT_S * self._timeout_scale):
                return await self._nodes.call(node_id, "POST", path, body)
        except TimeoutError:
            raise UnavailableError(f"node {node_id} is not answering") from None
        except AgentenvError as error:
            raise UnavailableError(f"node {node_id} has failed to do its part: {error}") from error
