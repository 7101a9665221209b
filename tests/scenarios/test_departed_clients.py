"""An operation whose client leaves in the middle of it is finished all the same."""

import httpx
import pytest

from tests.hosts.census import running_vms
from tests.scenarios.vmm import vmm_held_up

pytestmark = [pytest.mark.portable, pytest.mark.full]


def _ask_and_leave(host, sandbox, operation, body):
    with vmm_held_up(host, sandbox):
        with pytest.raises(httpx.ReadTimeout):
            host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/{operation}", body, timeout=host.scale)
        assert host.is_healthy()  # so the agent has seen the client go


def test_a_pause_is_finished(host, sandbox, keeper):
    keeper.grow(256, 256)
    _ask_and_leave(host, sandbox, "pause", {})
    host.wait(lambda: sandbox.get_info().state == "paused" and running_vms(host) == 0)
    sandbox.connect()
    keeper.verify()


def test_a_fork_is_finished_but_for_the_one_child_of_eight_that_fails(host, sandbox, keeper):
    def listed():
        return [item["sandboxID"] for item in host.api("GET", "/v2/sandboxes").json()]

    keeper.grow(256, 256)
    host.empty_pool()
    host.run("touch", host.runtime / "netns/4")
    _ask_and_leave(host, sandbox, "fork", {"count": 8, "timeout": 3600})
    host.wait(lambda: len(listed()) == 8, 60)
    for sandbox_id in listed():
        keeper.copy(sandbox_id).verify()
    assert sandbox.sandbox_id in listed()
    assert len(listed()) == running_vms(host) == 8
