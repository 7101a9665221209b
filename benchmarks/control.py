"""The control plane at native speed, beside that of the first release. A cycle is a create and its kill."""

import asyncio
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import uvloop

from agentenv_host.vm.host_usage import cpu_seconds
from benchmarks.rows import Row
from benchmarks.stand_in import stand_in_host
from tests.hosts.host import API_KEY
from tests.hosts.overhead import counted, daemons_of

CLIENTS = 50
TURNS, TURN_S = 4, 15
"""The two sides take turns, for a minute each in all."""
FEW, MANY = 10, 1000
TIMED_CREATES = 100
COUNTED_CYCLES = 50


class Client:
    def __init__(self, session):
        self._session = session
        self.create_ms = []

    async def create(self):
        started = time.perf_counter()
        async with self._session.post("/sandboxes", json={"templateID": "base", "timeout": 3600}) as reply:
            assert reply.status == 201, await reply.text()
            sandbox_id = (await reply.json())["sandboxID"]
        self.create_ms.append((time.perf_counter() - started) * 1000)
        return sandbox_id

    async def kill(self, sandbox_id):
        async with self._session.delete(f"/sandboxes/{sandbox_id}") as reply:
            assert reply.status == 204, await reply.text()


def as_clients(host, count, work):
    """Runs `work(client)` that many times at once. Returns the times of all their creates."""

    async def run():
        async with aiohttp.ClientSession(host.url, headers={"X-API-Key": API_KEY}) as session:
            client = Client(session)
            await asyncio.gather(*(work(client) for _ in range(count)))
            return client.create_ms

    return uvloop.run(run())


def cycling_for(seconds):
    deadline = time.monotonic() + seconds

    async def work(client):
        while time.monotonic() < deadline:
            await client.kill(await client.create())

    return work


def one_at_a_time(host, count):
    """Each create finds the pool full and the host at rest."""

    async def work(client):
        for _ in range(count):
            await asyncio.to_thread(host.spares)
            await client.kill(await client.create())

    return as_clients(host, 1, work)


def _cpu_s(host):
    """By process, and by each of the threads that are alive."""
    processes, threads = Counter(), Counter()
    for name, pid in daemons_of(host).items():
        processes[name] = cpu_seconds(pid)
        for task in Path(f"/proc/{pid}/task").iterdir():
            try:
                spent_ns = int((task / "schedstat").read_text().split()[0])
            except (FileNotFoundError, ProcessLookupError):
                continue
            threads[f"{name}, {'main thread' if task.name == str(pid) else f'thread {task.name}'}"] = spent_ns / 1e9
    return processes, threads


@dataclass
class Load:
    """The totals of one side's turns."""

    create_ms: list
    seconds: float
    process_s: Counter
    thread_s: Counter

    def take_turn(self, host):
        host.spares()
        (processes, threads), started = _cpu_s(host), time.monotonic()
        self.create_ms += as_clients(host, CLIENTS, cycling_for(TURN_S))
        self.seconds += time.monotonic() - started
        host.spares()
        processes_after, threads_after = _cpu_s(host)
        self.process_s += processes_after - processes
        self.thread_s += threads_after - threads

    def per_cycle_ms(self, seconds):
        return seconds * 1000 / len(self.create_ms)

    def figures(self):
        """Each one's name, unit and target, and its value."""
        yield f"cycles a second, from {CLIENTS} clients", "1/s", 4, len(self.create_ms) / self.seconds
        yield "p50 of a create among those", "ms", None, median(self.create_ms)
        yield "p99", "ms", None, quantiles(self.create_ms, n=100)[-1]
        yield "CPU of the agent and its daemons for a cycle", "ms", 0.25, self.per_cycle_ms(self.process_s.total())
        for name, seconds in self.process_s.items():
            yield f"CPU of the {name}", "ms", None, self.per_cycle_ms(seconds)
        yield "CPU of the busiest thread", "ms", 0.1, self.per_cycle_ms(max(self.thread_s.values()))

    def print_threads(self, side):
        for name, seconds in self.thread_s.most_common(6):
            print(f"{side}: {self.per_cycle_ms(seconds):6.2f} ms a cycle in the {name}", file=sys.stderr)


def _under_load(hosts):
    loads = [Load([], 0, Counter(), Counter()) for _ in hosts]
    for _ in range(TURNS):
        for host, load in zip(hosts, loads, strict=True):
            load.take_turn(host)
    for side, load in zip(("ours", "release"), loads, strict=True):
        load.print_threads(side)
    for (name, unit, target, ours), (*_, released) in zip(*(load.figures() for load in loads), strict=True):
        yield Row(name, ours, released, target, unit, higher_is_better=unit == "1/s")


def _counts(hosts):
    totals = []
    for host in hosts:
        with counted(host) as counts:
            one_at_a_time(host, COUNTED_CYCLES)
            host.spares()
        totals.append(counts)
    for kind in (kind for kind in totals[0] if kind != "ublk commands"):  # its disks are FUSE files
        yield Row(f"{kind} in a cycle", *(counts[kind] / COUNTED_CYCLES for counts in totals), unit="")


def _among_many(host):
    def fill_to(count):
        missing = iter(range(count - host.node()["sandboxCount"]))

        async def work(client):
            for _ in missing:
                await client.create()

        as_clients(host, 8, work)

    fill_to(FEW)
    among_few = one_at_a_time(host, TIMED_CREATES)
    fill_to(MANY)
    among_many = one_at_a_time(host, TIMED_CREATES)
    host.clear()
    fill_to(FEW)
    among_few += one_at_a_time(host, TIMED_CREATES)
    yield Row(f"a create with {MANY:,} alive, against {FEW}", median(among_many), median(among_few), 1.15)


def measure(folder):
    with stand_in_host(folder / "ours") as ours:
        with stand_in_host(folder / "release", released=True) as released:
            for host in (ours, released):
                as_clients(host, CLIENTS, cycling_for(2))
            yield from _under_load((ours, released))
            yield from _counts((ours, released))
        yield from _among_many(ours)
