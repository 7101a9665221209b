"""A restored guest does not think that it is still the moment of its capture."""

import time

import pytest

from tests.scenarios.shell import run

pytestmark = pytest.mark.full


def test_the_first_command_after_a_long_wait_sees_the_hosts_time(host, sandbox):
    def host_time():
        return float(host.run("date", "+%s.%N"))

    sandbox.pause()
    snapshot = sandbox.create_snapshot().snapshot_id
    time.sleep(30)
    for restore in (lambda: host.create(snapshot), lambda: sandbox.fork(timeout=3600)[0], sandbox.connect):
        restored = restore()
        before = host_time()
        assert before - 1 < float(run(restored, "date +%s.%N")) < host_time() + 1
