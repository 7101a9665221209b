"""The route that samples many sandboxes at once."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Call, Reply, operation
from agentenv_host.plugin.sandbox_api import Sandboxes

FRESH_S = 60
SandboxId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Wanted(BaseModel):
    sandbox_ids: Annotated[list[SandboxId], Field(max_length=100), BeforeValidator(lambda text: text.split(","))] = (
        Field(default=[])
    )


class Samples(Reply):
    sandboxes: dict[str, dict[str, Any]]
    """By id. Each is an item of that sandbox's own metrics."""


@dataclass(frozen=True)
class MetricRoutes:
    _sandboxes: Sandboxes
    _nodes: Nodes | None

    @operation("GET", "/sandboxes/metrics", status=200, access=Access.TEAM)
    async def sample(self, call: Call, query: Wanted) -> Samples:
        """Take a sample of each of these sandboxes. Those that are unknown, or give none, are left out."""
        ids = list(dict.fromkeys(query.sandbox_ids))
        recent = zip(ids, await asyncio.gather(*map(self._recent, ids)), strict=True)
        return Samples(sandboxes={sandbox_id: dict(samples[-1]) for sandbox_id, samples in recent if samples})

    async def _recent(self, sandbox_id: str) -> Sequence[Mapping[str, Any]]:
        start = int(time.time()) - FRESH_S
        try:
            if self._nodes:  # which routes it to the sandbox's node
                return list(
                    await self._nodes.call(self._nodes.me, "GET", f"/sandboxes/{sandbox_id}/metrics?start={start}")
                )
            return await self._sandboxes.metrics(sandbox_id, start)
        except AgentenvError:  # one broken guest must not hide the others, and its own route says what is wrong
            return ()
