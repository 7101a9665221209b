"""The real provider on a real etcd, for nodes whose sandboxes are only records."""

import asyncio
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web

from agentenv_host.state.ids import new_id
from agentenv_host.testing.cluster import Member
from agentenv_plugins.cluster.provider import EtcdCluster
from agentenv_plugins.cluster.settings import ClusterSettings
from tests.hosts.host import TIMEOUT_SCALE


async def until(condition, what=""):
    deadline = time.monotonic() + 30 * TIMEOUT_SCALE
    while not condition():
        assert time.monotonic() < deadline, what or condition
        await asyncio.sleep(0.02)


@pytest.fixture
async def join(tmp_path):
    """`await join(etcd's settings, count)` adds members to one cluster."""
    name, members = new_id(), []

    async def add(settings, count):
        for member in (added := [Member(len(members) + number) for number in range(count)]):
            members.append(member)
            (home := tmp_path / member.id).mkdir()
            member.settings = ClusterSettings(
                url=member.url, secret="known to all the nodes", **{"name": name} | settings
            )
            host = SimpleNamespace(home=home, runtime=home, timeout_scale=TIMEOUT_SCALE)
            member.cluster = EtcdCluster(member.settings, host)
            agent = await undo.enter_async_context(member.agent)
            await member.cluster.join(member)
            agent.push_async_callback(member.cluster.leave)
            await (runner := web.AppRunner(member.app(), handler_cancellation=True)).setup()
            agent.push_async_callback(runner.cleanup)
            await web.SockSite(runner, member.listener).start()
        await until(lambda: all({each.id for each in added} <= set(one.cluster.nodes.ids()) for one in added))
        return added

    async with AsyncExitStack() as undo:
        yield add
