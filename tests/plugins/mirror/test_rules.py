"""The parts of the mirror that do no I/O."""

import asyncio
from collections import Counter

import pytest

from agentenv_plugins.mirror import protocol, tracker
from agentenv_plugins.mirror.health import FIRST_SKIP_S, LONGEST_SKIP_S, Health
from agentenv_plugins.mirror.ring import Ring
from agentenv_plugins.mirror.tracker import Tracker
from agentenv_plugins.mirror.transfers import Transfer


def test_of_a_thousand_readers_one_asks_the_origin_and_none_serves_more_than_four():
    claims, depths, served = Tracker(), {}, Counter()
    for node_id in map(str, range(1000)):
        (holders,) = claims.claim("key", [0], node_id).holders
        depths[node_id] = depths[holders[0]] + 1 if holders else 0
        served.update(holders[:1])
    assert (list(depths.values()).count(0), max(served.values())) == (1, 4)
    assert max(depths.values()) <= 20


def test_the_latest_reader_is_always_named_and_never_the_asker():
    claims, last = Tracker(), None
    for node_id in map(str, [*range(40), *range(40), 3, 4, 3]):
        (holders,) = claims.claim("key", [0], node_id).holders
        assert node_id not in holders
        assert last in holders if last else not holders
        last = node_id


def test_a_tracker_forgets_the_chunks_that_were_claimed_longest_ago(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_CHUNKS", 2)
    claims = Tracker()
    claims.claim("key", [0, 1, 2], "a")
    assert claims.claim("key", [2, 1, 0], "b").holders == [["a"], ["a"], []]


def test_the_ring_spreads_spans_and_a_new_node_takes_only_its_share():
    ids = [f"{number:08x}" for number in range(20)]
    before, after = ([next(ring.trackers("key", span)) for span in range(4000)] for ring in (Ring(ids[1:]), Ring(ids)))
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {ids[0]}
    assert max(Counter(after).values()) < 2 * 4000 / 20


async def test_a_transfer_keeps_only_later_claims_waiting():
    transfer = Transfer(asyncio.get_running_loop())
    earlier, equal, later = (asyncio.create_task(transfer.wait(ticket)) for ticket in (4, 5, 6))
    transfer.note_ticket(5)
    assert (await earlier, await equal, later.done()) == (None, None, False)
    transfer.outcome.set_result(b"chunk")
    assert await later == b"chunk"


class Clock:
    now = 1000.0

    def skipped_for(self, health, node_id):
        started = self.now
        while health.is_skipped(node_id):
            self.now += 1
        return self.now - started


def test_a_peer_that_keeps_failing_is_skipped_for_ever_longer():
    clock, waits = Clock(), []
    health = Health(lambda: clock.now)
    for _ in range(8):
        for _ in range(3):  # requests that were under way together
            health.note_failure("a", was_silent=True)
        assert not health.is_skipped("b")
        waits.append(clock.skipped_for(health, "a"))
    assert waits == [15, 30, 60, 120, 240, 480, 600, 600]
    health.note_answer("a")
    health.note_failure("a", was_silent=False)
    assert clock.skipped_for(health, "a") == FIRST_SKIP_S


def test_a_right_answer_does_not_make_up_for_a_wrong_chunk():
    clock = Clock()
    health = Health(lambda: clock.now)
    health.note_wrong_chunk("a")
    health.note_answer("a")
    assert clock.skipped_for(health, "a") == LONGEST_SKIP_S


def test_a_node_that_reaches_nobody_stops_trying_one_peer_after_another():
    clock = Clock()
    health = Health(lambda: clock.now)
    for node_id in "abc":
        assert not health.is_skipped("z")
        health.note_failure(node_id, was_silent=True)
    assert clock.skipped_for(health, "z") == 15
    health.note_failure("d", was_silent=True)
    assert clock.skipped_for(health, "z") == 30


@pytest.mark.parametrize(
    "body",
    [
        b"[]",
        b'{"ticket": -1, "holders": [[]]}',
        b'{"ticket": true, "holders": [[]]}',
        b'{"ticket": 1, "holders": []}',
        b'{"ticket": 1, "holders": ["a"]}',
        b'{"ticket": 1, "holders": [[[]]]}',
        b"\xff",
    ],
)
def test_a_malformed_claim_is_refused(body):
    with pytest.raises(ValueError, match=r"malformed|decode"):
        protocol.decode_claim(body, 1)
