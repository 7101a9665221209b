"""Carries out what plugins' operations ask of sandboxes, with the same bodies and replies as the routes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentenv_host.agent.node import Node
from agentenv_host.api import bodies, dispatch, replies
from agentenv_host.plugin.callers import acting_as, current_caller
from agentenv_host.plugin.sandbox_api import Connection
from agentenv_host.plugin.sandboxes import Summary, Transition
from agentenv_host.plugin.startup import Envd
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.supervisor import Line
from agentenv_host.sandboxes.create import Creator
from agentenv_host.sandboxes.events import Events
from agentenv_host.sandboxes.orchestrator import Orchestrator
from agentenv_host.sandboxes.records import Query
from agentenv_host.templates.names import TemplateNames
from agentenv_host.templates.resolver import Start


@dataclass(frozen=True)
class LocalSandboxes:
    _node: Node
    _creator: Creator
    _orchestrator: Orchestrator
    _names: TemplateNames
    _envd_of: Callable[[str], Envd]
    _events: Events

    async def get(self, sandbox_id: str) -> Summary:
        await self._node.registry.authorize(sandbox_id)
        return (await self._node.registry.get(sandbox_id)).summary()

    async def connection(self, sandbox_id: str) -> Connection:
        await self._node.registry.authorize(sandbox_id)
        return replies.Connection.of(await self._orchestrator.get(sandbox_id), self._node)

    async def matching(self, metadata: Mapping[str, str]) -> Sequence[Summary]:
        query = Query(limit=-1, metadata=metadata, oldest_first=True, team=current_caller().team)
        records = await self._orchestrator.search(query)
        return [sandbox.summary() for record in records if (sandbox := self._node.registry.find(record.id))]

    async def create(
        self, body: Mapping[str, object], *, cold: bool = False, disks: Mapping[str, Layers] = {}
    ) -> Connection:
        with dispatch.parsing("body"):
            parsed = (bodies.CreateCold if cold else bodies.Create).model_validate_json(json.dumps(dict(body)))
        return replies.Connection.of(await self._creator.create(parsed.request().with_disks(disks)), self._node)

    async def pause(self, sandbox_id: str, *, memory: bool = True) -> None:
        await self._node.registry.authorize(sandbox_id)
        await self._orchestrator.pause(sandbox_id, memory=memory, require_healthy=False)

    async def resume(self, sandbox_id: str, timeout_s: int) -> Connection:
        await self._node.registry.authorize(sandbox_id)
        return replies.Connection.of(await self._orchestrator.resume(sandbox_id, timeout_s, Start()), self._node)

    async def extend(self, sandbox_id: str, timeout_s: int) -> None:
        await self._node.registry.authorize(sandbox_id)
        await self._orchestrator.set_timeout(sandbox_id, timeout_s, may_shorten=False)

    async def metrics(self, sandbox_id: str, start: int) -> Sequence[Mapping[str, Any]]:
        await self._node.registry.authorize(sandbox_id)
        samples = (await self._orchestrator.usage(sandbox_id)).between(start, None)
        return [replies.Metric.of(*sample).model_dump(mode="json", by_alias=True) for sample in samples]

    async def console(self, sandbox_id: str) -> Sequence[Line]:
        await self._node.registry.authorize(sandbox_id)
        return await self._orchestrator.console(sandbox_id)

    async def transitions(self, sandbox_id: str) -> Sequence[Transition]:
        await self._node.registry.authorize(sandbox_id)
        return [each for each in self._events.recent if each.sandbox.sandbox_id == sandbox_id]

    async def kill(self, sandbox_id: str) -> None:
        await self._node.registry.authorize(sandbox_id)
        await self._orchestrator.kill(sandbox_id)

    async def snapshot(self, sandbox_id: str, *, memory: bool = True) -> str:
        with acting_as(await self._node.registry.authorize(sandbox_id)):
            template, _ = await self._orchestrator.snapshot(sandbox_id, None, memory=memory)
        return template.reference

    async def delete_snapshot(self, name: str) -> None:
        await self._names.delete(name)

    def envd(self, sandbox_id: str) -> Envd:
        return self._envd_of(sandbox_id)
