"""What a node does in a cluster of 20, beside one of 3, when clients start the same number of sandboxes for each node.

The agents are real, and their VMM is a stand-in. As behind a load balancer, each request goes to a node at random. A
cycle is a create, a description and a kill.
"""

import asyncio
import random
import time
from collections import Counter

import aiohttp
import uvloop

from agentenv_host.vm.host_usage import cpu_seconds
from benchmarks.rows import Row
from benchmarks.stand_in.cluster import stand_in_cluster
from tests.hosts.host import API_KEY
from tests.hosts.overhead import daemons_of

FEW, MANY = 3, 20
CYCLES_PER_NODE_PER_S = 1
WARM_S, IDLE_S, TIMED_S = 10, 15, 60


async def _cycles(nodes, seconds):
    async def ask(method, path, status, **options):
        async with session.request(method, draw.choice(nodes).url + path, **options) as reply:
            assert reply.status == status, await reply.text()
            return await reply.json() if status != 204 else None

    async def cycle(at_s):
        await asyncio.sleep(at_s)
        path = f"/sandboxes/{(await ask('POST', '/sandboxes', 201, json={'templateID': 'base'}))['sandboxID']}"
        await ask("GET", path, 200)
        await ask("DELETE", path, 204)

    draw, count = random.Random(1), len(nodes) * CYCLES_PER_NODE_PER_S * seconds
    async with aiohttp.ClientSession(headers={"X-API-Key": API_KEY}) as session:
        await asyncio.gather(*(cycle(seconds * number / count) for number in range(count)))
    return count


def _totals(cluster):
    handled = 'grpc_server_handled_total{{grpc_code="OK",grpc_method="{}".*}}'.format
    return {
        "seconds": time.monotonic(),
        "agents": sum(cpu_seconds(node.agent_pid()) for node in cluster.nodes),
        "daemons": sum(cpu_seconds(pid) for node in cluster.nodes for pid in daemons_of(node).values()),
        "etcd": cluster.etcd_metric("process_cpu_seconds_total"),
        "events": cluster.etcd_metric("etcd_debugging_mvcc_events_total"),
        "writes": cluster.etcd_metric("etcd_debugging_mvcc_current_revision"),
        "calls": cluster.etcd_metric(handled("(?:Txn|Range)")),
    }


def _during(cluster, work):
    """What `work` returned, and what was spent meanwhile."""
    before = _totals(cluster)
    result = work()
    time.sleep(1)
    spent = Counter(_totals(cluster))
    spent.subtract(before)
    return result, spent


def _figures(cluster):
    """What an idle cluster spends in the same time is taken off, since it would hide a difference."""
    nodes = cluster.nodes
    uvloop.run(_cycles(nodes, WARM_S))
    for node in nodes:
        node.spares()
    _, idle = _during(cluster, lambda: time.sleep(IDLE_S))
    count, busy = _during(cluster, lambda: uvloop.run(_cycles(nodes, TIMED_S)))
    each = {name: (busy[name] - idle[name] * busy["seconds"] / idle["seconds"]) / count for name in busy}
    return [
        ("events that a node receives in a second", "1/s", 1.2, busy["events"] / len(nodes) / TIMED_S),
        ("CPU of the agents and their daemons for a cycle", "ms", 1.2, each["daemons"] * 1000),
        ("CPU of the agents alone for a cycle", "ms", None, each["agents"] * 1000),
        ("CPU of an idle agent in a second", "ms", None, idle["agents"] / idle["seconds"] / len(nodes) * 1000),
        ("writes to etcd for a cycle", "", None, each["writes"]),
        ("reads from etcd for a cycle", "", None, each["calls"] - each["writes"]),
        ("CPU of etcd for a cycle", "ms", None, each["etcd"] * 1000),
    ]


def measure(folder):
    with stand_in_cluster(folder / "nodes") as cluster:
        cluster.grow(FEW)
        few = _figures(cluster)
        cluster.grow(MANY - FEW)
        many = _figures(cluster)
    return [
        Row(f"{MANY} nodes against {FEW}: {name}", ours, baseline, target, unit)
        for (name, unit, target, ours), (*_, baseline) in zip(many, few, strict=True)
    ]
