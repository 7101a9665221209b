"""A simulation: the real placement and sandbox table, on a real etcd, with nodes that are only counters.

One node really is a member. Nothing crosses a network, and no node starts a VM.
"""

import asyncio
import random
import time
import tracemalloc
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import uvloop

from agentenv_host.plugin.cluster import Resident
from agentenv_host.plugin.placement import Candidate, Placing
from agentenv_host.state.ids import new_id
from agentenv_host.testing.model_nodes import ModelNode
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.placement import Placer, by_load_and_layers
from agentenv_plugins.cluster.sandbox_table import SandboxTable
from agentenv_plugins.cluster.schema import PROTOCOL, Member
from agentenv_plugins.cluster.session import Session
from agentenv_plugins.cluster.settings import ClusterSettings
from benchmarks.rows import Row
from tests.hosts.services import etcd_on_loopback

SIZES = (100, 10_000), (1000, 100_000)
TIMED, ROUNDS, AT_ONCE, TEMPLATES = 5000, 5, 64, 50
NODE_GIB, VM_MIB = 256, 64


@asynccontextmanager
async def _watching(settings, node_id, home):
    session = Session(settings, 1, ModelNode(node_id), home)
    async with AsyncExitStack() as undo:
        undo.push_async_callback(session.etcd.close)
        undo.push_async_callback(asyncio.wait, [work := asyncio.create_task(session.run_forever())])
        undo.callback(work.cancel)
        await session.connected.wait()
        yield session


async def _seconds_for(count, work):
    async def worker():
        for _ in numbers:
            await work()

    numbers, started = iter(range(count)), time.perf_counter()
    await asyncio.gather(*(worker() for _ in range(AT_ONCE)))
    return time.perf_counter() - started


class _Simulation:
    def __init__(self, session, node_count):
        self._session, self._random = session, random.Random(1)
        self.ids = [f"{self._random.getrandbits(32):08x}" for _ in range(node_count)]
        self.vms, self._held = Counter(), set()
        self._ledgers = {node_id: SandboxTable(session, node_id, 1) for node_id in self.ids}
        self._placer = Placer(ClusterSettings().candidates, self._ask, lambda _, each: by_load_and_layers(each), 1)

    async def join(self):
        for node_id in self.ids:
            member = Member(
                id=node_id,
                url=f"http://{node_id}.invalid",
                platform="model",
                drained=False,
                labels={},
                protocol=PROTOCOL,
            )
            key, lease = self._session.keys.members + node_id, await self._session.etcd.grant(3600)
            await self._session.etcd.commit([], [etcd.put(key, member.model_dump_json(), lease)])
        while not self._session.view.members.keys() >= set(self.ids):
            await asyncio.sleep(0.05)

    async def fill(self, count):
        """In batches, as forks would."""
        for node_id in self.ids:
            await self._admit(node_id, "base", count // len(self.ids))

    async def create(self):
        placing = Placing("create", f"template-{self._random.randrange(TEMPLATES)}")
        members = [member for member in self._session.view.members.values() if member.id in self._ledgers]
        member = await anext(self._placer.choices(placing, members, self._random.choice(self.ids)))
        with self._placer.sending_to(member):
            await self._admit(member.id, placing.template, 1)

    async def _admit(self, node_id, template, count):
        await self._ledgers[node_id].admit(
            [Resident(new_id(), template, time.time(), "passing", False) for _ in range(count)]
        )
        self.vms[node_id] += count
        self._held.add((node_id, template))

    async def _ask(self, member, placing):
        free_bytes = (NODE_GIB << 30) - self.vms[member.id] * (VM_MIB << 20)
        return Candidate(member.id, self.vms[member.id], free_bytes, (member.id, placing.template) in self._held, None)


async def _measure(server, node_count, sandbox_count):
    own = {"url": "http://watcher.invalid", "secret": "never used at all", "timeout_s": 120, "lost_after_s": 3600}
    settings, size = ClusterSettings(**server.settings, **own), f"{node_count:,} nodes, {sandbox_count:,} sandboxes"
    async with _watching(settings, "00000000", server.folder) as session:
        client, keys, simulation = session.etcd, session.keys, _Simulation(session, node_count)
        await simulation.join()
        await simulation.fill(sandbox_count - TIMED)

        ours_s = bare_s = writes = 0
        for _ in range(ROUNDS):
            before = await client.revision(keys.identity)
            ours_s += await _seconds_for(TIMED // ROUNDS, simulation.create)
            writes += await client.revision(keys.identity) - before
            bare_s += await _seconds_for(
                TIMED // ROUNDS, lambda: client.commit([], [etcd.put(f"/bare/{new_id()}", "x" * 100)])
            )
        assert len([item async for item in client.scan(etcd.under(keys.entries))]) == sandbox_count
        watched_bytes = sum([len(item.key) + len(item.value) async for item in client.scan(keys.membership)])

    tracemalloc.start()
    async with _watching(settings, "00000001", server.folder):
        held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return [
        Row(f"{size}: placements, over bare writes to etcd", TIMED / ours_s, TIMED / bare_s, unit="1/s"),
        Row(f"{size}: etcd writes, over creates", writes, TIMED, unit="count"),
        Row(
            f"{size}: a node's memory, over the watched keys and values",
            held_bytes / 2**20,
            watched_bytes / 2**20,
            unit="MiB",
        ),
        Row(
            f"{size}: VMs of the fullest node, over the mean",
            max(simulation.vms.values()),
            sandbox_count / node_count,
            unit="VMs",
        ),
    ]


def measure(folder):
    rows = []
    for node_count, sandbox_count in SIZES:
        (own := folder / f"cluster-{node_count}").mkdir()
        with etcd_on_loopback(own) as server:
            rows += uvloop.run(_measure(server, node_count, sandbox_count))
    return rows
