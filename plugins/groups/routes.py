"""The routes under /groups."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import AgentenvError, ConflictError, NotFoundError
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_host.plugin.tasks import uninterrupted
from agentenv_plugins.groups import pages
from agentenv_plugins.groups.bodies import (
    Failure,
    Group,
    GroupPage,
    GroupReport,
    MemberOutcome,
    PauseGroup,
    ResumeGroup,
    UnansweredNode,
)
from agentenv_plugins.groups.members import MEMBERS_PATH, Members

PARALLEL_ON_A_NODE = 8
PARALLEL = 128

Action = Callable[[str], Awaitable[bool]]
"""Takes a sandbox's id, and says whether it changed anything."""


class GroupRoutes:
    def __init__(self, sandboxes: Sandboxes, members: Members) -> None:
        self._sandboxes = sandboxes
        self._members = members

    @operation("POST", "/groups/pause", status=200, access=Access.TEAM, stores=True)
    async def pause(self, call: Call, body: PauseGroup) -> GroupReport:
        """Pause every sandbox that has this metadata."""
        pause = partial(self._members.pause, memory=body.memory)
        return await uninterrupted(self._act_on_all(body, partial(self._unless_already, pause, paused=True)))

    @operation("POST", "/groups/resume", status=200, access=Access.TEAM)
    async def resume(self, call: Call, body: ResumeGroup) -> GroupReport:
        """Resume every paused sandbox that has this metadata."""
        resume = partial(self._members.resume, timeout_s=body.timeout)
        return await uninterrupted(self._act_on_all(body, partial(self._unless_already, resume, paused=False)))

    @operation("POST", "/groups/kill", status=200, access=Access.TEAM)
    async def kill(self, call: Call, body: GroupPage) -> GroupReport:
        """End every sandbox that has this metadata."""
        return await uninterrupted(self._act_on_all(body, self._kill_unless_ended))

    @operation("POST", MEMBERS_PATH, status=200, access=Access.TEAM)
    async def members(self, call: Call, body: Group) -> list[str]:
        """For the nodes of a cluster: the ids of this node's sandboxes that have this metadata."""
        return [each.sandbox_id for each in await self._sandboxes.matching(body.metadata)]

    async def _unless_already(self, change: Callable[[str], Awaitable[None]], sandbox_id: str, *, paused: bool) -> bool:
        try:
            await change(sandbox_id)
        except ConflictError:
            if await self._members.is_paused(sandbox_id) != paused:
                raise
            return False
        return True

    async def _kill_unless_ended(self, sandbox_id: str) -> bool:
        try:
            await self._members.kill(sandbox_id)
        except NotFoundError:
            return False
        return True

    async def _act_on_all(self, group: GroupPage, action: Action) -> GroupReport:
        outcomes: dict[str, MemberOutcome | None] = {}
        in_all, workers, unanswered = asyncio.Semaphore(PARALLEL), [], []

        async def work(queue: Iterator[str]) -> None:
            for sandbox_id in queue:
                async with in_all:
                    outcomes[sandbox_id] = await _outcome(action, sandbox_id)

        page = await pages.find(self._members, group)
        for node_id, found in page.by_node.items():
            if isinstance(found, AgentenvError):
                unanswered.append(UnansweredNode(node_id=node_id, error=Failure.of(found)))
                continue
            new = [each for each in found if each not in outcomes]  # one that has just moved may be on two lists
            outcomes |= dict.fromkeys(new)
            queue = iter(new)
            workers += [work(queue) for _ in new[:PARALLEL_ON_A_NODE]]
        await asyncio.gather(*workers)
        sandboxes = [each for each in outcomes.values() if each]
        complete = not unanswered and not any(each.error for each in sandboxes)
        report = GroupReport(complete=complete, sandboxes=sandboxes, unanswered_nodes=unanswered)
        if page.next_token:
            report.next_token = page.next_token
        return report


async def _outcome(action: Action, sandbox_id: str) -> MemberOutcome:
    try:
        return MemberOutcome(sandbox_id=sandbox_id, outcome="done" if await action(sandbox_id) else "unchanged")
    except AgentenvError as error:
        return MemberOutcome(sandbox_id=sandbox_id, outcome="failed", error=Failure.of(error))
