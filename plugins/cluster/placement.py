"""Where a sandbox goes. A few nodes are asked how they stand, so no node's load is ever written to etcd."""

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
"""How long to wait for the rest once one with room has answered."""
_GIB = 1 << 30

Ask = Callable[[Member, Placing], Awaitable[Candidate]]
Rank = Callable[[Placing, Sequence[Candidate]], Sequence[Candidate]]


def by_load_and_layers(candidates: Sequence[Candidate]) -> list[Candidate]:
    """By VMs for each free GiB. One that has none of the layers must be half as loaded as one that has all."""

    def cost(candidate: Candidate) -> tuple[bool, float]:
        load = (candidate.vm_count + 1) / max(candidate.free_bytes / _GIB, 0.01)
        return bool(candidate.lack), load * (2 - candidate.held)

    return sorted(candidates, key=cost)


def home_of(name: str, members: Collection[Member]) -> Member:
    """The same on every node, and the same for most names after one joins or leaves."""
    seed = zlib.crc32(name.encode(errors="replace"))
    return max(members, key=lambda member: (seed ^ int(member.id, 16)) * 0x9E3779B1 % (1 << 32))


class Placer:
    def __init__(self, count: int, ask: Ask, rank: Rank, timeout_scale: float) -> None:
        self._count = count
        self._ask = ask
        self._rank = rank
        self._straggler_s = STRAGGLER_S * timeout_scale
        self._under_way = Counter[str]()

    async def choices(self, placing: Placing, members: Collection[Member], likely: str) -> AsyncGenerator[Member, None]:
        """Best first, for as long as they refuse. Those without room come after all others that were asked.

        Each round asks a few. The first has `likely` and the template's home, which tend to hold the layers.
        """
        left, crowded = {member.id: member for member in members}, []
        favoured = [likely, home_of(placing.template, members).id] if members else []
        for _ in range(ROUNDS):
            asked = {each: left.pop(each) for each in favoured if each in left}
            asked |= {
                each: left.pop(each) for each in random.sample(list(left), min(self._count - len(asked), len(left)))
            }
            for candidate in (
                self._rank(placing, answers) if (answers := await self._poll(placing, asked.values())) else ()
            ):
                if candidate.lack:
                    crowded.append(asked[candidate.node_id])
                else:
                    yield asked[candidate.node_id]
        for member in crowded[:1]:  # it will queue the sandbox, and one such wait is enough
            yield member

    @contextmanager
    def sending_to(self, member: Member) -> Iterator[None]:
        """Or all of a burst would go to whichever node looked best before it."""
        self._under_way[member.id] += 1
        try:
            yield
        finally:
            self._under_way[member.id] -= 1

    async def _poll(self, placing: Placing, members: Collection[Member]) -> list[Candidate]:
        answers: list[Candidate] = []

        async def ask(member: Member) -> None:
            try:
                answers.append(candidate := replace(await self._ask(member, placing), labels=member.labels))
            except UnavailableError:
                return
            if not candidate.lack and patience.when() is None:
                patience.reschedule(asyncio.get_running_loop().time() + self._straggler_s)

        try:
            async with asyncio.timeout(None) as patience:
                await asyncio.gather(*map(ask, members))
        except TimeoutError:
            pass
        return [replace(each, vm_count=each.vm_count + self._under_way[each.node_id]) for each in answers]
