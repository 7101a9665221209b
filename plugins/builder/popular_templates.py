"""Gives a template that is started often a capture of its own, in the background. No create waits for that."""

import asyncio
import logging

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.templates import TemplateSettings

log = logging.getLogger(__name__)

MAX_COUNTED = 4096
"""Past it, the template that was started longest ago is forgotten. So only starts that are close together add up."""
MAX_WAITING = 64


class PopularTemplates:
    def __init__(self, host: Host, services: BuilderServices) -> None:
        self._host = host
        self._services = services
        self._starts: dict[tuple[str, Size], int] = {}
        self._waiting = asyncio.Queue[tuple[str, Size]](MAX_WAITING)

    def count_start(self, image_id: str, size: Size) -> None:
        """The count begins again once it is queued, so a capture that fails or is evicted must be earned again."""
        starts = self._starts.pop((image_id, size), 0) + 1
        if 0 < self._host.settings(TemplateSettings).own_capture_after <= starts and not self._waiting.full():
            self._waiting.put_nowait((image_id, size))
            return
        self._starts[image_id, size] = starts
        if len(self._starts) > MAX_COUNTED:
            del self._starts[next(iter(self._starts))]

    async def capture_forever(self) -> None:
        """One at a time."""
        # A cancelled capture whose cleanup fails raises that failure in place of the cancellation.
        while (task := asyncio.current_task()) and not task.cancelling():
            image_id, size = await self._waiting.get()
            try:
                async with self._services.lease() as lease:
                    await self._services.warm.of(await lease.get(image_id), size, lease, log.debug)
            except Exception as error:
                is_a_bug = not isinstance(error, AgentenvError)
                log.warning("a template that is started often stays on the shared guest: %s", error, exc_info=is_a_bug)
