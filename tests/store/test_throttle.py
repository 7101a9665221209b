"""Uploads keep to their rate, on a clock that moves only when they sleep."""

import pytest

from agentenv_host.cluster import throttle
from agentenv_host.cluster.throttle import BURST_S, CONTENDED_FOR_S, Throttle
from agentenv_host.state.config import Config, StoreSettings
from tests.orchestration.virtual_time import Clock

MIB = bytes(1 << 20)


class Rig(Clock):
    def __init__(self):
        super().__init__()
        self.guests_fetch_until = 0
        config = Config({"store": StoreSettings(upload_mib_per_s=100, contended_upload_mib_per_s=10)})
        self.throttle = Throttle(config, lambda: min(self.time(), self.guests_fetch_until))

    def sleep(self, seconds):
        self.now += seconds

    def seconds_for(self, *sizes_mib):
        """For uploads that take turns."""
        started = self.now
        sent = list(zip(*(self.throttle.paced([MIB] * size) for size in sizes_mib), strict=True))
        assert sum(map(len, sent)) == sum(sizes_mib)
        return self.now - started


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(throttle, "time", rig := Rig())
    return rig


def test_uploads_share_one_rate_and_a_rest_earns_only_a_short_burst(rig):
    assert rig.seconds_for(10) == 0
    rig.sleep(3600)
    assert rig.seconds_for(500, 500) == pytest.approx(10 - BURST_S)


def test_uploads_slow_down_while_guests_fetch_but_never_stop(rig):
    rig.guests_fetch_until = rig.time() + 3600
    assert rig.seconds_for(100) == pytest.approx(10 - BURST_S)
    rig.guests_fetch_until = rig.time()
    assert rig.seconds_for(10 * CONTENDED_FOR_S + 100) == pytest.approx(CONTENDED_FOR_S + 1, abs=0.1)
