import random

import pytest

from agentenv_host.plugin.errors import UnavailableError
from agentenv_plugins.groups.bodies import GroupPage
from agentenv_plugins.groups.pages import NODES_AT_ONCE_FOR_A_PAGE, find


class Members:
    def __init__(self, by_node):
        self.by_node, self.asked = by_node, 0

    def node_ids(self):
        return list(self.by_node)

    async def find(self, node_id, metadata):
        self.asked += 1
        return self.by_node[node_id]


@pytest.mark.parametrize("seed", range(20))
async def test_pages_have_every_sandbox_once_name_the_silent_node_and_ask_few(seed):
    draw = random.Random(seed)
    by_node = {f"{n:08x}": [f"{draw.getrandbits(64):x}" for _ in range(draw.randrange(6))] for n in range(40)}
    by_node[silent := draw.choice(list(by_node))] = UnavailableError("silent")
    members, limit, token, pages, unanswered = Members(by_node), draw.randrange(1, 30), "", [], set()
    while token is not None:
        found = await find(
            members, GroupPage.model_validate({"metadata": {"a": ""}, "limit": limit, "nextToken": token})
        )
        unanswered |= {node for node, answer in found.by_node.items() if not isinstance(answer, list)}
        pages.append([each for node, answer in found.by_node.items() if node != silent for each in answer])
        token = found.next_token
    everything = [each for node, answer in by_node.items() if node != silent for each in sorted(answer)]
    assert pages == [everything[start : start + limit] for start in range(0, len(everything), limit)]
    assert unanswered == {silent}
    assert members.asked <= len(by_node) + len(pages) * NODES_AT_ONCE_FOR_A_PAGE
