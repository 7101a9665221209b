import asyncio

from agentenv_plugins.builder.fair_queue import FairQueue


class Crowd:
    """Each is named by its team's letter and a number, and keeps its place until it is cancelled."""

    def __init__(self, places):
        self.queue, self.tasks, self.served = FairQueue(places), {}, []

    async def _hold(self, name):
        async with self.queue.place(name[0]):
            self.served.append(name)
            await asyncio.Future()

    async def add(self, names):
        self.tasks |= {name: asyncio.create_task(self._hold(name)) for name in names.split()}
        await asyncio.sleep(0)

    async def end(self, names):
        ending = [self.tasks.pop(name) for name in names.split()]
        for task in ending:
            task.cancel()
        await asyncio.wait(ending)


async def test_teams_take_turns_and_each_is_served_in_its_own_order():
    await (crowd := Crowd(1)).add("a1 a2 a3 a4 b1 b2 c1")
    while crowd.tasks:
        await crowd.end(crowd.served[-1])
    assert crowd.served == ["a1", "a2", "b1", "c1", "a3", "b2", "a4"]


async def test_a_place_goes_to_the_team_that_has_the_fewest():
    await (crowd := Crowd(4)).add("a1 a2 a3 a4 a5 b1 b2 b3")
    for name in ("a1", "a2", "a3"):
        await crowd.end(name)
    assert crowd.served[4:] == ["b1", "b2", "a5"]
    await crowd.end(" ".join(crowd.tasks))


async def test_one_that_leaves_while_it_waits_or_just_as_its_turn_comes_takes_no_place():
    await (crowd := Crowd(1)).add("a1 b1 c1 d1")
    await crowd.end("b1")
    crowd.tasks["a1"].cancel()
    await asyncio.sleep(0)
    await crowd.end("c1")
    assert crowd.served == ["a1", "d1"]
    await crowd.end("d1")
    assert not crowd.queue.is_full
