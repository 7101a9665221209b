"""A timeout that is extended as it runs out: either the call fails, or the sandbox lives."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scenarios.shell import run
from tests.scenarios.vmm import vmm_held_up

pytestmark = [pytest.mark.portable, pytest.mark.full, pytest.mark.parametrize("on_timeout", ["kill", "pause"])]


def _extend(host, sandbox):
    return host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/timeout", {"timeout": 3600}).status_code


def _state(host, sandbox):
    return host.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json().get("state", "gone")


def _sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


def test_an_extension_at_the_deadline_holds_or_is_refused(host, on_timeout):
    refused, ended = {"kill": (404, "gone"), "pause": (409, "paused")}[on_timeout]
    outcomes = set()
    # A request takes some milliseconds to arrive, so most are sent just before.
    for offset_ms in (-900, *range(-40, 1, 5), 200):
        sandbox = host.create(lifecycle={"on_timeout": on_timeout})
        sandbox.set_timeout(1)
        deadline = sandbox.get_info().end_at.timestamp()
        _sleep_until(deadline + offset_ms / 1000)
        status = _extend(host, sandbox)
        _sleep_until(deadline + 0.5 * host.scale)
        outcomes.add((status, _state(host, sandbox)))
        sandbox.kill()
    assert outcomes == {(204, "running"), (refused, ended)}


def test_a_timer_that_waited_behind_an_extension_does_nothing(host, on_timeout):
    sandbox, step_s = host.create(lifecycle={"on_timeout": on_timeout}), round(host.scale + 0.5)
    sandbox.set_timeout(2 * step_s)
    with ThreadPoolExecutor() as pool:
        with vmm_held_up(host, sandbox):
            capturing = pool.submit(sandbox.create_snapshot)
            time.sleep(step_s / 2)
            extending = pool.submit(_extend, host, sandbox)
            time.sleep(2 * step_s)
            assert not extending.done()
        capturing.result()
        assert extending.result() == 204
    sandbox.create_snapshot()  # its turn comes after the timer's
    assert run(sandbox, "echo alive") == "alive\n"
    assert sandbox.get_info().end_at.timestamp() > time.time() + 3000
