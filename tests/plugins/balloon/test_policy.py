import random

import pytest

from agentenv_host.plugin.density import GuestMemory
from agentenv_plugins.balloon import policy
from agentenv_plugins.balloon.policy import MIB, History, Inflation

IDLE_S = 20


def first_due(history, *, traffic_at=0, under_pressure=False):
    due = (now for now in range(1000) if policy.is_due(history, traffic_at, now, IDLE_S, under_pressure=under_pressure))
    return next(due, None)


def grown(by_mib, at=0):
    return History(50 * MIB, 50 * MIB, 0).with_sample((50 + by_mib) * MIB, at)


def test_a_guest_that_has_hardly_grown_is_left_alone():
    assert first_due(grown(15), under_pressure=True) is None


def test_a_round_waits_until_growth_and_traffic_have_both_ended_unless_the_host_is_pressed():
    assert first_due(grown(100, at=5)) == 5 + IDLE_S
    assert first_due(grown(100, at=5), traffic_at=9) == 9 + IDLE_S
    assert first_due(grown(100, at=5), traffic_at=9, under_pressure=True) == 0


def test_slow_growth_adds_up_and_what_reporting_gave_back_does_not():
    history = grown(0)
    for step in range(1, 200):
        history = history.with_sample(50 * MIB + step * MIB // 10, step)
    assert first_due(history) is not None
    assert first_due(history.with_sample(55 * MIB, 200)) is None


def test_a_finished_round_is_not_repeated_and_a_failed_one_ever_later():
    history, waits = grown(100), []
    assert first_due(history.after_round(140 * MIB, 30, finished=True)) is None
    for _ in range(5):
        history = history.after_round(150 * MIB, 0, finished=False)
        waits.append(first_due(history) / IDLE_S)
    assert waits == [2, 4, 8, 8, 8]


class Guest:
    def __init__(self, total_mib, used_mib):
        self.total, self.used, self.ballooned = total_mib * MIB, used_mib * MIB, 0

    @property
    def memory(self):
        free = self.total - self.used - self.ballooned
        return GuestMemory(self.total, free, max(free - 4 * MIB, 0), free // 10, 0, 0, self.ballooned)

    def start(self, *, reports=False):
        return policy.next_step(Inflation.start(self.memory, reports_free_pages=reports), self.memory, 0)


@pytest.mark.parametrize("seed", range(100))
def test_no_target_reaches_into_the_reserve_whatever_the_guest_does(seed):
    rng = random.Random(seed)
    total_mib = rng.choice([128, 1024, 65536])
    guest = Guest(total_mib, rng.randrange(total_mib))
    step = guest.start(reports=rng.random() < 0.3)
    for _ in range(200):
        if not step:
            return
        left = guest.memory.available - (step.target - guest.ballooned)
        assert left >= max(guest.total // 16, 16 * MIB)
        guest.ballooned += max(rng.choice([0, 1, 1, 2]) * (step.target - guest.ballooned) // 2, 0)
        guest.used = min(max(guest.used + rng.randint(-9, 9) * guest.total // 100, 0), guest.total - guest.ballooned)
        step = policy.next_step(step, guest.memory, 1)
    pytest.fail("the inflation never ended")


@pytest.mark.parametrize(("reports", "expected_mib"), [(False, 1024 - 100 - 4 - 64), (True, 92)])
def test_it_takes_all_that_is_spare_or_only_what_reporting_misses(reports, expected_mib):
    guest = Guest(1024, 100)
    step = guest.start(reports=reports)
    while step:
        guest.ballooned = step.target
        step = policy.next_step(step, guest.memory, 1)
    assert guest.ballooned == expected_mib * MIB


def test_a_target_that_is_not_approached_counts_as_a_stall():
    guest = Guest(1024, 100)
    first = guest.start()
    stalled = policy.next_step(policy.next_step(first, guest.memory, 1), guest.memory, 1)
    assert (stalled.target, stalled.stalled_s) == (first.target, 2)
    guest.ballooned = MIB
    assert policy.next_step(stalled, guest.memory, 1).stalled_s == 0
