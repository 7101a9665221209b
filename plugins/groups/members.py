"""Finds a group's sandboxes and acts on one of them: on a lone host directly, and in a cluster as a client would."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from agentenv_host.plugin.errors import AgentenvError, UnavailableError
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.sandbox_api import Sandboxes

MEMBERS_PATH = "/groups/members"
LIST_TIMEOUT_S = 10


class Members(Protocol):
    def node_ids(self) -> Sequence[str]: ...

    async def find(self, node_id: str, metadata: Mapping[str, str]) -> Sequence[str] | AgentenvError:
        """The ids of that node's sandboxes, or why it did not give them."""

    async def is_paused(self, sandbox_id: str) -> bool: ...
    async def pause(self, sandbox_id: str, *, memory: bool) -> None: ...
    async def resume(self, sandbox_id: str, timeout_s: int) -> None: ...
    async def kill(self, sandbox_id: str) -> None: ...


@dataclass(frozen=True)
class LocalMembers:
    _sandboxes: Sandboxes

    def node_ids(self) -> Sequence[str]:
        return ["self"]

    async def find(self, node_id: str, metadata: Mapping[str, str]) -> Sequence[str]:
        return [each.sandbox_id for each in await self._sandboxes.matching(metadata)]

    async def is_paused(self, sandbox_id: str) -> bool:
        return (await self._sandboxes.get(sandbox_id)).state == "paused"

    async def pause(self, sandbox_id: str, *, memory: bool) -> None:
        await self._sandboxes.pause(sandbox_id, memory=memory)

    async def resume(self, sandbox_id: str, timeout_s: int) -> None:
        await self._sandboxes.resume(sandbox_id, timeout_s)

    async def kill(self, sandbox_id: str) -> None:
        await self._sandboxes.kill(sandbox_id)


@dataclass(frozen=True)
class ClusterMembers:
    """Each request is routed, so a resume is placed, and a sandbox that has just moved is followed."""

    _nodes: Nodes
    _timeout_scale: float

    def node_ids(self) -> Sequence[str]:
        return self._nodes.ids()

    async def find(self, node_id: str, metadata: Mapping[str, str]) -> Sequence[str] | AgentenvError:
        try:
            async with asyncio.timeout(LIST_TIMEOUT_S * self._timeout_scale):
                return list(await self._nodes.call(node_id, "POST", MEMBERS_PATH, {"metadata": metadata}))
        except TimeoutError:
            return UnavailableError(f"node {node_id} is not answering")
        except AgentenvError as error:
            return error

    async def is_paused(self, sandbox_id: str) -> bool:
        described = await self._nodes.call(self._nodes.me, "GET", f"/sandboxes/{sandbox_id}")
        return bool(described["state"] == "paused")

    async def pause(self, sandbox_id: str, *, memory: bool) -> None:
        await self._nodes.call(self._nodes.me, "POST", f"/sandboxes/{sandbox_id}/pause", {"memory": memory})

    async def resume(self, sandbox_id: str, timeout_s: int) -> None:
        await self._nodes.call(self._nodes.me, "POST", f"/sandboxes/{sandbox_id}/resume", {"timeout": timeout_s})

    async def kill(self, sandbox_id: str) -> None:
        await self._nodes.call(self._nodes.me, "DELETE", f"/sandboxes/{sandbox_id}")
