import asyncio

from agentenv_host.state import metrics


async def test_a_stopwatch_has_its_own_tasks_phases_and_counts_an_overlap_once(monkeypatch):
    clock = [0]
    monkeypatch.setattr(metrics, "perf_counter", lambda: clock[0])

    async def in_phase(name, turns):
        with metrics.phase(name):
            for _ in range(turns):
                await asyncio.sleep(0)

    async def tick():
        clock[0] += 5

    stranger = asyncio.create_task(in_phase("seal", 3))
    with metrics.stopwatch() as durations_s:
        for _ in range(2):
            await asyncio.gather(in_phase("vmm", 1), in_phase("vmm", 2), tick())
        await stranger
    assert durations_s == {"vmm": 10}
