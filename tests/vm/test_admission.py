import asyncio
import dataclasses
import random
from contextlib import suppress

import pytest

from agentenv_host.plugin.errors import CapacityError
from agentenv_host.state.config import CapacitySettings, load_config
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.capacity import Capacity, Claim, Pressure
from agentenv_host.vm.host_usage import HostReading

GIB = 1 << 30
SMALL = "sandboxes.parallel_starts = 2\n[capacity]\nmax_vms = 3\nmax_waiting = 5\nmin_free_disk_mib = 0"
HOST = HostReading(memory_total=100 * GIB, memory_available=100 * GIB, disk_total=100 * GIB, disk_free=100 * GIB)


def lack(claims, host=HOST, *, returning=False, **settings):
    return Capacity(CapacitySettings(**settings), host, claims).lack(Claim(GIB, GIB), returning=returning) or "fits"


def test_idle_vms_are_admitted_up_to_the_overcommit_limit():
    assert lack([Claim(GIB, GIB)] * 899, memory_overcommit=10) == "fits"
    assert "memory_overcommit" in lack([Claim(GIB, GIB)] * 901, memory_overcommit=10)
    assert lack([Claim(GIB, GIB)] * 901, memory_overcommit=10, returning=True) == "fits"
    assert "disk_overcommit" in lack([Claim(GIB, 200 * GIB)], disk_overcommit=2)


def test_busy_ones_only_as_far_as_they_are_measured():
    full = Claim(GIB, GIB, private=GIB)
    assert lack([full] * 89) == "fits"
    assert "MiB of memory are free" in lack([full] * 91)
    assert "MiB of memory are free" in lack([full] * 10, memory_mib=10 << 10)
    assert [lack([full] * count, returning=True) == "fits" for count in (94, 96)] == [True, False]


@pytest.mark.parametrize(("free_gib", "expected"), [*zip((21, 19, 9, 4, 2), Pressure, strict=True)])
def test_memory_that_others_use_counts_too(free_gib, expected):
    host = dataclasses.replace(HOST, memory_available=free_gib * GIB)
    assert Capacity(CapacitySettings(), host, []).pressure is expected


@pytest.fixture
def admission(tmp_path):
    (tmp_path / "config.toml").write_text(SMALL)
    return Admission(load_config([], {"AGENTENV_CONFIG": f"{tmp_path}/config.toml", "AGENTENV_HOME": "/"}))


async def test_the_first_to_come_is_served_first_but_after_those_that_return(admission):
    async def start(name):
        async with admission.starting(claim := Claim(1, 1), returning=name.isupper()):
            order.append(name)
        admission.release(claim)

    order, running = [], [Claim(1, 1) for _ in range(3)]
    for claim in running:
        admission.adopt(claim)
    starts = asyncio.gather(*map(start, "abCdE"))
    await asyncio.sleep(0)
    admission.release(running[0])
    await starts
    assert "".join(order) == "CEabd"


@pytest.mark.parametrize("seed", range(20))
async def test_the_queue_keeps_its_bounds_through_failures_and_cancellations(admission, seed):
    rng, starting, admitted = random.Random(seed), set(), []

    async def pass_time():
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(0)

    async def live(number):
        claim = Claim(1, 1)
        with suppress(CapacityError, ZeroDivisionError):
            async with admission.starting(claim, returning=False):
                admitted.append(number)
                starting.add(number)
                try:
                    assert (len(starting) <= 2, admission.capacity().vm_count <= 3) == (True, True)
                    await pass_time()
                    1 / rng.randrange(4)
                finally:
                    starting.remove(number)
            try:
                await pass_time()
            finally:
                admission.release(claim)

    tasks = []
    for number in range(100):
        tasks.append(asyncio.create_task(live(number)))
        if rng.random() < 0.3:
            rng.choice(tasks[-8:]).cancel()
        if rng.random() < 0.4:
            await pass_time()
        assert admission.waiting_count <= 5
    await asyncio.wait(tasks)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
    assert (admission.capacity().vm_count, admission.waiting_count) == (0, 0)
    assert len(admitted) > 20
