import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from unittest.mock import AsyncMock, Mock

import pytest

from agentenv_host.sandboxes import memory_pressure
from agentenv_host.state.config import load_config
from agentenv_host.vm import host_usage
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.capacity import Claim
from tests.hosts.host import TIMEOUT_SCALE

GIB = 1 << 30


@pytest.mark.parametrize(
    ("parallel_starts", "free_gib", "told"),
    [(2, 50, [False]), (1, 50, []), (1, 15, [True])],
    ids=["a turn is free", "a burst", "a burst while memory is short"],
)
async def test_reclaim_waits_for_a_burst_unless_memory_is_short(tmp_path, monkeypatch, parallel_starts, free_gib, told):
    host = host_usage.HostReading(100 * GIB, free_gib * GIB, 100 * GIB, 100 * GIB)
    monkeypatch.setattr(host_usage, "read_host", lambda _: host)
    (tmp_path / "config.toml").write_text(f"sandboxes.parallel_starts = {parallel_starts}")
    admission = Admission(load_config([], {"AGENTENV_CONFIG": f"{tmp_path}/config.toml", "AGENTENV_HOME": "/"}))
    measured = asyncio.Event()
    providers, registry = Mock(storage=AsyncMock()), Mock(with_vms=list)

    async with admission.starting(Claim(1, 1), returning=False):
        monitor = memory_pressure.MemoryMonitor(
            providers, providers.density, registry, admission, Mock(hibernate_idle=measured.set)
        )
        task = asyncio.create_task(monitor.run_forever())
        await asyncio.wait_for(measured.wait(), 10 * TIMEOUT_SCALE)
        task.cancel()

    assert [call.kwargs["under_pressure"] for call in providers.density.observe.call_args_list] == told


async def test_memory_is_measured_while_the_default_thread_pool_is_full(tmp_path, monkeypatch):
    class FullPool(ThreadPoolExecutor):
        def submit(self, *_):
            outcomes.put_nowait("queued behind slow work")
            return Future()

    readings = (host_usage.HostReading(100 * GIB, free_gib * GIB, 100 * GIB, 100 * GIB) for free_gib in (50, 40))
    monkeypatch.setattr(host_usage, "read_host", lambda _: next(readings))
    (tmp_path / "config.toml").touch()
    admission = Admission(load_config([], {"AGENTENV_CONFIG": f"{tmp_path}/config.toml", "AGENTENV_HOME": "/"}))
    outcomes, providers = asyncio.Queue(), Mock(storage=AsyncMock())
    hibernation = Mock(hibernate_idle=lambda: outcomes.put_nowait(admission.capacity().free))
    monitor = memory_pressure.MemoryMonitor(providers, providers.density, Mock(with_vms=list), admission, hibernation)

    asyncio.get_running_loop().set_default_executor(FullPool())
    task = asyncio.create_task(monitor.run_forever())
    outcome = await outcomes.get()
    task.cancel()
    assert outcome == 40 * GIB
