"""Plugins' periodic tasks."""

import asyncio

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.hooks import hookimpl
from tests.orchestration.simulation import simulation


class Ticking:
    def __init__(self):
        self.times = []

    @hookimpl
    def agentenv_tasks(self, nodes):
        async def tick():
            self.times.append(asyncio.get_running_loop().time())
            if len(self.times) == 2:
                raise HostError("not now")
            return 10

        assert nodes is None
        return [tick]


def test_hook_tasks_run_at_their_own_pace_and_again_after_a_failure(caplog):
    with simulation(ticking := Ticking()) as sim:
        sim.run(asyncio.sleep, 25)
        sim.stop()
    assert [round(at - ticking.times[0]) for at in ticking.times] == [0, 10, 11, 21]
    assert "cannot run a task of the plugin Ticking: not now" in caplog.text
