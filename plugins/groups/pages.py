"""Lists a group, or one page of it: node after node, and each node's sandboxes in the order of their ids."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.groups.bodies import GroupPage
from agentenv_plugins.groups.members import Members

NODES_AT_ONCE = 128
NODES_AT_ONCE_FOR_A_PAGE = 8


@dataclass
class Found:
    by_node: dict[str, Sequence[str] | AgentenvError] = field(default_factory=dict)
    next_token: str | None = None
    """A node's id, a dot, and the last id that was taken from it."""


async def find(members: Members, group: GroupPage) -> Found:
    first, _, after = group.next_token.partition(".")
    node_ids, found, room = sorted(each for each in members.node_ids() if each >= first), Found(), group.limit
    at_once = NODES_AT_ONCE_FOR_A_PAGE if group.limit else NODES_AT_ONCE
    for start in range(0, len(node_ids), at_once):
        batch = node_ids[start : start + at_once]
        answers = await asyncio.gather(*(members.find(each, group.metadata) for each in batch))
        for node_id, answer in zip(batch, answers, strict=True):
            if isinstance(answer, AgentenvError):
                found.by_node[node_id] = answer
                continue
            left = [each for each in (sorted(answer) if group.limit else answer) if node_id != first or each > after]
            found.by_node[node_id] = taken = left[:room]
            if len(taken) < len(left):
                found.next_token = f"{node_id}.{taken[-1] if taken else ''}"
                return found
            room = room and room - len(taken)
    return found
