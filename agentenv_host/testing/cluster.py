"""The suite for cluster providers. Each test needs an empty cluster, which takes a node for lost within seconds."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from typing import Any

import pytest
import pytest_asyncio
from aiohttp import ClientSession, web

from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.errors import MovedError
from agentenv_host.plugin.host import Host
from agentenv_host.testing.hosts import running
from agentenv_host.testing.model_nodes import API_KEY, ModelNode
from agentenv_host.testing.provider import ProviderSuite

MakeMember = Callable[[Host, str], Cluster]


class Member(ModelNode):
    def __init__(self, number: int) -> None:
        super().__init__(f"{number:08x}")
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = "http://{}:{}".format(*self.listener.getsockname())
        self.agent = AsyncExitStack()

    async def call(self, method: str, path: str) -> tuple[int, Any]:
        async with (
            ClientSession(self.url, headers=API_KEY) as client,
            client.request(method, path, json={"templateID": "base"}) as reply,
        ):
            return reply.status, await reply.json()


class ClusterSuite(ProviderSuite[Cluster]):
    @pytest.fixture
    def make_member(self) -> MakeMember:
        """In the place of `make_provider`. It also takes the URL at which the node listens."""
        raise NotImplementedError(f"{type(self).__name__} needs the fixture make_member")

    @pytest.fixture
    def make_provider(self, make_member: MakeMember) -> Callable[[Host], Cluster]:
        return lambda host: make_member(host, "http://127.0.0.1:1")

    @pytest_asyncio.fixture
    async def members(self, plugin_host: Host, make_member: MakeMember) -> AsyncIterator[list[Member]]:
        members = [Member(number) for number in range(3)]
        async with AsyncExitStack() as undo:
            for member in members:
                agent = await undo.enter_async_context(member.agent)
                member.cluster = await agent.enter_async_context(running(make_member(plugin_host, member.url)))
                await member.cluster.join(member)
                agent.push_async_callback(member.cluster.leave)
                await (runner := web.AppRunner(member.app(), handler_cancellation=True)).setup()
                agent.push_async_callback(runner.cleanup)
                await web.SockSite(runner, member.listener).start()
            yield members

    async def create(self, members: list[Member]) -> tuple[str, Member]:
        sandbox_id = (await members[0].call("POST", "/sandboxes"))[1]["sandboxID"]
        return sandbox_id, next(member for member in members if sandbox_id in member.sandboxes)

    async def pause(self, sandbox_id: str, owner: Member) -> None:
        async def is_offered() -> bool:
            return owner.cluster.is_offered(sandbox_id)

        owner.change(sandbox_id, state="paused")
        await self.until(is_offered, "it is offered")

    async def test_creates_spread_and_every_node_finds_each(self, members: list[Member]) -> None:
        for _ in range(6):
            sandbox_id, owner = await self.create(members)
            for member in members:
                assert (await member.call("GET", f"/sandboxes/{sandbox_id}"))[1]["clientID"] == owner.id
        assert all(member.sandboxes for member in members)

    async def test_however_many_race_to_resume_a_sandbox_it_runs_once(self, members: list[Member]) -> None:
        sandbox_id, owner = await self.create(members)
        for number in range(1, 21):
            await self.pause(sandbox_id, owner)
            replies = await asyncio.gather(*(each.call("POST", f"/sandboxes/{sandbox_id}/resume") for each in members))
            assert [status for status, _ in replies].count(201) == 1
            assert sum(member.resume_count for member in members) == number
            (owner,) = (each for each in members if (it := each.resident(sandbox_id)) and it.state == "running")

    async def test_a_slow_adoption_whose_client_has_left_is_not_overtaken(self, members: list[Member]) -> None:
        async def is_adopting() -> bool:
            return any(member.adoption_count for member in members)

        sandbox_id, owner = await self.create(members)
        owner.drained = True
        await self.pause(sandbox_id, owner)
        for member in members:
            member.may_adopt.clear()
        first = asyncio.create_task(owner.call("POST", f"/sandboxes/{sandbox_id}/resume"))
        await self.until(is_adopting, "a node begins to adopt it")
        first.cancel()
        (heir,) = (member for member in members if member.adoption_count)
        for member in members:
            member.drained = member is not heir
        await asyncio.sleep(1)
        second = asyncio.create_task(heir.call("POST", f"/sandboxes/{sandbox_id}/resume"))
        await asyncio.wait([second], timeout=0.5)
        for member in members:
            member.may_adopt.set()
        assert ((await second)[0], heir.adoption_count) == (201, 1)

    async def test_a_node_cannot_use_what_has_moved(self, members: list[Member]) -> None:
        async def is_given_up() -> bool:
            return sandbox_id not in owner.sandboxes

        sandbox_id, owner = await self.create(members)
        owner.drained = True
        await self.pause(sandbox_id, owner)
        assert await owner.cluster.evacuate({sandbox_id: 60}) == []
        assert (await owner.call("GET", f"/sandboxes/{sandbox_id}"))[1]["state"] == "running"
        for step in (owner.cluster.lock, owner.cluster.claim):
            with pytest.raises(MovedError):
                await step(sandbox_id)
        await self.until(is_given_up, "its old node forgets it")

    @pytest.mark.parametrize("is_stored", [False, True])
    async def test_a_sandbox_outlives_its_node_only_if_it_is_stored(
        self, members: list[Member], is_stored: bool
    ) -> None:
        async def is_settled() -> bool:
            return any(sandbox_id in (each.sandboxes if is_stored else each.endings) for each in others)

        sandbox_id, owner = await self.create(members)
        others = [member for member in members if member is not owner]
        if is_stored:
            await self.pause(sandbox_id, owner)
        await owner.agent.aclose()
        await self.until(is_settled, "another node sees to it")
        status, body = await others[0].call("POST", f"/sandboxes/{sandbox_id}/resume")
        assert (status, body.get("message")) == ((201, None) if is_stored else (404, "node_lost"))

    async def test_templates_reach_every_node(self, members: list[Member]) -> None:
        async def all_agree() -> bool:
            return all(member.templates == {"b:1": "second"} for member in members)

        await members[0].cluster.rename({"a:1": "first"})
        assert members[0].templates == {"a:1": "first"}
        await members[1].cluster.rename({"a:1": None, "b:1": "second"})
        await self.until(all_agree, "all have the change")
