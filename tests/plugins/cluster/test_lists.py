"""The merging of the nodes' lists, with nodes that are only lists."""

import random
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from yarl import URL

from agentenv_host.plugin.errors import InvalidError, UnavailableError
from agentenv_host.plugin.nodes import COMPLETE, UNANSWERED
from agentenv_host.plugin.pages import NEXT_TOKEN, Page
from agentenv_plugins.cluster.lists import NODES_AT_ONCE, Lists
from agentenv_plugins.cluster.peers import json_of


class Nodes:
    def __init__(self, counts, seed=0, lost=()):
        draw = random.Random(seed)
        self.times = {
            f"{number:08x}": {f"{draw.getrandbits(64):x}": float(draw.randrange(500)) for _ in range(count)}
            for number, count in enumerate(counts)
        }
        self.me, self.silent, self.call_count, self.item_count = draw.choice(list(self.times)), set(), 0, 0
        members = {each: SimpleNamespace(id=each) for each in self.times}
        view = SimpleNamespace(loaded_members=lambda: members, owners=dict.fromkeys(lost))
        self._lists = Lists(view, self, self.me)

    def _serve(self, node_id, url):
        page, headers, is_descending = Page.model_validate(dict(url.query)), {}, url.query.get("order") != "asc"
        found = sorted(((at, name) for name, at in self.times[node_id].items()), reverse=is_descending)
        if after := page.next_token:
            found = [each for each in found if (each < after if is_descending else each > after)]
        found = page.cut(found, headers, lambda each: each)
        items = [{"sandboxID": name, "startedAt": datetime.fromtimestamp(at, UTC).isoformat()} for at, name in found]
        return web.json_response(items, headers=headers)

    async def ask(self, member, method, path):
        assert "order=node" not in path, "the first release would refuse that"
        if member.id in self.silent:
            raise UnavailableError("silent")
        reply = self._serve(member.id, URL(path, encoded=True))
        self.call_count, self.item_count = self.call_count + 1, self.item_count + len(json_of(reply))
        return reply

    async def page(self, headers=None, **query):
        async def here(request):
            return self._serve(self.me, request.rel_url)

        request = make_mocked_request("GET", str(URL("/v2/sandboxes").with_query(query)), headers)
        return await self._lists.sandboxes(request, here)

    async def pages(self, **query):
        replies = [await self.page(**query)]
        while token := replies[-1].headers.get(NEXT_TOKEN):
            replies.append(await self.page(**query, nextToken=token))
        return [[item["sandboxID"] for item in json_of(reply)] for reply in replies]

    def expected(self, order):
        by_node = [[(at, name) for name, at in each.items()] for each in self.times.values()]
        if order == "node":
            return [name for each in by_node for _, name in sorted(each, reverse=True)]
        return [name for _, name in sorted((pair for each in by_node for pair in each), reverse=order == "desc")]


@pytest.mark.parametrize("order", ["desc", "asc", "node"])
@pytest.mark.parametrize("seed", range(12))
async def test_pages_are_full_and_have_every_sandbox_once_in_order(order, seed):
    draw = random.Random(seed)
    nodes = Nodes([draw.choice([0, 0, 1, 7, 90]) for _ in range(draw.randrange(1, 25))], seed)
    limit, expected = draw.choice([3, 10, 100]), nodes.expected(order)
    pages = await nodes.pages(order=order, limit=limit)
    assert list(filter(None, pages)) == [expected[start : start + limit] for start in range(0, len(expected), limit)]
    assert all(pages[:-1])


async def test_a_page_costs_its_own_size_and_a_few_items_of_each_node():
    nodes = Nodes([100] * 50)
    await nodes.page(limit=100)
    assert nodes.item_count < 2 * 100 + 50 * 6


async def test_a_page_by_node_asks_only_the_nodes_that_fill_it():
    nodes = Nodes([10] * 500)
    await nodes.page(limit=100, order="node")
    assert nodes.call_count <= 10 + NODES_AT_ONCE
    with pytest.raises(InvalidError, match="order=node"):
        await nodes.page(order="node", nextToken=(await nodes.page(limit=1)).headers[NEXT_TOKEN])


@pytest.mark.parametrize("order", ["desc", "node"])
async def test_a_list_names_the_nodes_that_it_lacks_or_fails_if_it_must_be_complete(order):
    nodes = Nodes([2] * 4, lost=["ffffffff"])
    assert (await nodes.page({COMPLETE: "true"}, order=order)).headers[UNANSWERED] == "ffffffff"
    nodes.silent = {silent := min(nodes.times.keys() - {nodes.me})}
    reply = await nodes.page(order=order)
    assert (len(json_of(reply)), reply.headers[UNANSWERED]) == (6, f"{silent},ffffffff")
    with pytest.raises(UnavailableError, match=f"node {silent} is not answering"):
        await nodes.page({COMPLETE: "True"}, order=order)
