"""The route that makes a capture ahead of the first create that would need it."""

import logging
from dataclasses import dataclass

from pydantic import Field

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import InvalidError, NotFoundError
from agentenv_host.plugin.operations import Body, Call, CpuCount, MemoryMib, Name, Reply, operation
from agentenv_host.plugin.templates import BASE

log = logging.getLogger(__name__)


class Prepare(Body):
    template_id: Name = Field(default=BASE, alias="templateID")
    cpu_count: CpuCount | None = None
    memory_mb: MemoryMib | None = Field(default=None, alias="memoryMB")
    own_capture: bool = False
    """Even if the template could start on the shared guest."""


class Prepared(Reply):
    cpu_count: int
    memory_mb: int


@dataclass(frozen=True)
class PrepareRoutes:
    core: BuilderServices

    @operation("POST", "/nodes/{id}/captures", status=200, access=Access.ADMIN)
    async def prepare(self, call: Call, body: Prepare) -> Prepared:
        """Make the capture that a create of this size needs: the shared guest, or the template's own."""
        if call.id not in (self.core.node_id, "self"):
            raise NotFoundError(f"node {call.id[:64]!r} not found")
        async with self.core.lease() as lease:
            template, image = await self.core.resolver.find(body.template_id, lease)
            if template.sandbox_id:
                raise InvalidError(f"{template.short_reference!r} is a snapshot, which is a capture already")
            size = self.core.resolver.size(body.cpu_count, body.memory_mb, usual=image.manifest.size)
            await (self.core.warm.of if body.own_capture else self.core.warm.prepare)(image, size, lease, log.debug)
        return Prepared(cpu_count=size.cpu_count, memory_mb=size.memory_mib)
