"""Chooses the node for a sandbox. A few nodes are polled for their load, so load is never written to etcd."""

import asyncio
import random
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.placement import Candidate, Placing
from agentenv_plugins.cluster.schema import Member

ROUNDS = 3
STRAGGLER_S = 0.25
"""How long to wait for the other nodes once one with room has answered."""
_GIB = 1 << 30

Ask = Callable[[Member, Placing], Awaitable[Candidate]]
Rank = Callable[[Placing, Sequence[Candidate]], Sequence[Candidate]]


def by_load_and_layers(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sorts by VMs per free GiB. A node with none of the layers ties with one that has all and twice the load."""

    def cost(candidate: Candidate) -> tuple[bool, float]:
        load = (candidate.vm_count + 1) / max(candidate.free_bytes / _GIB, 0.01)
        return bool(candidate.lack), load * (2 - candidate.held)

    return sorted(candidates, key=cost)


def preferred_node(name: str, members: Collection[Member]) -> Member:
    """Rendezvous hashing: all nodes agree on the result, and few names move when a node joins or leaves."""
    seed = zlib.crc32(name.encode(errors="replace"))
    return max(members, key=lambda member: (seed ^ int(member.id, 16)) * 0x9E3779B1 % (1 << 32))


class Placer:
    def __init__(self, count: int, ask: Ask, rank: Rank, timeout_scale: float) -> None:
        self._count = count
        self._ask = ask
        self._rank = rank
        self._straggler_s = STRAGGLER_S * timeout_scale
        self._in_flight = Counter[str]()

    async def choices(
        self, placing: Placing, members: Collection[Member], likely: str, *, may_queue: bool = True
    ) -> AsyncGenerator[Member, None]:
        """Yields nodes to try, best first, and last of all, with `may_queue`, one that is full.

        Each round polls a few. The first includes `likely` and the template's preferred node, which tend to hold the
        layers.
        """
        left, full = {member.id: member for member in members}, []
        preferred = [likely, preferred_node(placing.template, members).id] if members else []
        for _ in range(ROUNDS):
            asked = {each: left.pop(each) for each in preferred if each in left}
            asked |= {
                each: left.pop(each) for each in random.sample(list(left), min(self._count - len(asked), len(left)))
            }
            for candidate in (
                self._rank(placing, answers) if (answers := await self._poll(placing, asked.values())) else ()
            ):
                if not candidate.lack:
                    yield asked[candidate.node_id]
                elif may_queue:
                    full.append(asked[candidate.node_id])
        for member in full[:1]:  # it will queue the sandbox, and one such wait is enough
            yield member

    @contextmanager
    def sending_to(self, member: Member) -> Iterator[None]:
        """Counts a start in flight as load, or a whole burst would go to the node that looked best before it."""
        self._in_flight[member.id] += 1
        try:
            yield
        finally:
            self._in_flight[member.id] -= 1

    async def _poll(self, placing: Placing, members: Collection[Member]) -> list[Candidate]:
        answers: list[Candidate] = []

        async def ask(member: Member) -> None:
            try:
                answers.append(candidate := replace(await self._ask(member, placing), labels=member.labels))
            except UnavailableError:
                return
            if not candidate.lack and deadline.when() is None:
                deadline.reschedule(asyncio.get_running_loop().time() + self._straggler_s)

        try:
            async with asyncio.timeout(None) as deadline:
                await asyncio.gather(*map(ask, members))
        except TimeoutError:
            pass
        return [replace(each, vm_count=each.vm_count + self._in_flight[each.node_id]) for each in answers]
