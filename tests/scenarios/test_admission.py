"""A host that is full says so, and what it has accepted keeps working."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException, Sandbox

from tests.scenarios.shell import at_once, run

pytestmark = pytest.mark.portable


def create(host):
    return host.api("POST", "/sandboxes", {"templateID": "base", "timeout": 3600})


def connect(host, reply):
    return Sandbox.connect(reply.json()["sandboxID"], timeout=3600, **host.sdk_options())


def test_of_twice_as_many_creates_as_fit_half_work_and_half_get_429(host, amount):
    fitting = amount(3, 12, lab=None)
    budget_mib = int((fitting + 0.5) * host.memory_mib / 2 / 0.9)
    with host.configured(capacity={"memory_mib": budget_mib, "memory_overcommit": 2, "max_wait_s": 1}):
        replies = sorted(at_once(lambda _: create(host), range(2 * fitting)), key=lambda reply: reply.status_code)
        assert [reply.status_code for reply in replies] == [201] * fitting + [429] * fitting
        for refusal in replies[fitting:]:
            assert "maximum number of concurrent" in refusal.json()["message"]
            assert int(refusal.headers["Retry-After"]) > 0
        sandboxes = [connect(host, reply) for reply in replies[:fitting]]
        work = "dd if=/dev/zero of=/dev/shm/kept bs=1M count=50 2>/dev/null; echo done"
        assert at_once(lambda sandbox: run(sandbox, work), sandboxes) == ["done\n"] * fitting
        with pytest.raises(RateLimitException):
            host.create()
        too_large = host.api("POST", "/sandboxes", {"templateID": "base", "memoryMB": 4 * budget_mib})
        assert (too_large.status_code, "too large" in too_large.text) == (400, True)
        sandboxes[0].kill()
        assert create(host).status_code == 201


def test_a_burst_queues_up_to_a_bound(host):
    with host.configured(capacity={"max_vms": 1, "max_waiting": 1, "max_wait_s": 600}), ThreadPoolExecutor() as pool:
        first, second = host.create(), pool.submit(create, host)
        host.wait(lambda: host.node()["sandboxWaitingCount"] == 1)
        assert "capacity.max_waiting" in create(host).json()["message"]
        assert host.api("POST", f"/sandboxes/{first.sandbox_id}/rollback", {"snapshotID": "base"}).status_code == 204
        first.kill()
        assert second.result().status_code == 201
        third = pool.submit(create, host)
        host.wait(lambda: host.node()["sandboxWaitingCount"] == 1)
        host.restart_agent()
        assert third.result().status_code == 429, "an agent that stops keeps nobody waiting"


def test_a_full_disk_admits_nothing(host):
    with host.configured(capacity={"min_free_disk_mib": 1 << 30, "max_wait_s": 0}):
        assert "of its disk are free" in create(host).json()["message"]


def test_under_pressure_it_reclaims_then_refuses_then_hibernates_the_longest_idle(host):
    marks = {"reclaim_below": 0.6, "refuse_below": 0.4, "hibernate_below": 0.2}
    capacity = {"memory_mib": 900, "max_wait_s": 0} | marks

    def hibernated():
        return [item["sandboxID"] for item in host.api("GET", "/v2/sandboxes").json() if item["hibernated"]]

    def fill_until(pressure):
        """Memory that no reclaim can take back."""
        while host.node()["memory"]["pressure"] != pressure and not hibernated():
            for sandbox in growing:
                run(sandbox, "dd if=/dev/zero of=$(mktemp -p /dev/shm) bs=1M count=25")
            time.sleep(1.2)

    with host.configured(capacity=capacity, balloon={"idle_s": 3600}):
        oldest, idle, *growing = (host.create() for _ in range(4))
        run(oldest, "dd if=/dev/zero of=/dev/shm/kept bs=1M count=100")
        run(idle, "dd if=/dev/zero of=cached bs=1M count=60")
        fill_until("reclaim")
        host.wait(lambda: host.node()["memory"]["reclaimedBytes"] > 50 << 20)
        fill_until("refuse")
        assert (create(host).status_code, hibernated()) == (429, [])
        fill_until("hibernate")
        assert host.wait(hibernated) == [oldest.sandbox_id]
        assert run(oldest, "stat -c %s /dev/shm/kept") == f"{100 << 20}\n"
