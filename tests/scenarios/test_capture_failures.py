"""A capture that fails publishes nothing and loses nothing."""

import pytest
from e2b import SandboxException, SandboxState

from tests.hosts.census import running_vms
from tests.hosts.disk import filled, refusing_new_layers
from tests.hosts.files import sealed_layers
from tests.scenarios.shell import run


def nearly_full_disk(host):
    """Fails late: the disk has been switched, and the memory layer is being written."""
    return filled(host, leaving_mib=64)


def full_disk(host):
    return filled(host, leaving_mib=0)


@pytest.mark.parametrize(
    "fault",
    [
        nearly_full_disk,
        pytest.param(full_disk, marks=pytest.mark.full_in_lab),
        pytest.param(refusing_new_layers, marks=pytest.mark.full_in_lab),
    ],
)
def test_the_guest_runs_on_and_the_next_capture_is_whole(host, sandbox, keeper, fault):
    keeper.grow(1024, 256, sync=True)
    keeper.verify()
    run(sandbox, "sync")
    keeper.ask("disk")  # nothing is left for the guest to write while the disk is full
    with fault(host) as reason:
        with pytest.raises(SandboxException, match=f"500: cannot .*{reason}"):
            sandbox.create_snapshot()
        with pytest.raises(SandboxException, match=f"500: cannot .*{reason}"):
            sandbox.pause()
        assert keeper.ask("memory") == keeper.memory
        assert sandbox.get_info().state == SandboxState.RUNNING
        assert host.api("GET", "/snapshots").json() == []

    assert run(sandbox, "echo alive") == "alive\n"
    keeper.grow(256, 256)
    assert sandbox.pause()
    sandbox.connect()
    keeper.verify()


@pytest.mark.portable
def test_a_paused_sandbox_can_be_killed_on_a_full_disk(host, baseline, sandbox):
    sandbox.pause()
    with full_disk(host):
        assert sandbox.kill()
        baseline.wait_for_return()


@pytest.mark.portable
@pytest.mark.full
def test_killing_paused_sandboxes_needs_neither_room_for_a_vm_nor_their_layers(host, baseline):
    def paused():
        sandbox = host.create()
        sandbox.pause()
        return sandbox

    with host.configured(capacity={"max_vms": 1, "max_wait_s": 0}):
        whole = [paused() for _ in range(3)]
        before, damaged = sealed_layers(host), paused()
        host.run("rm", *sealed_layers(host).keys() - before)
        occupant = host.create()
        assert host.api("POST", f"/sandboxes/{whole[0].sandbox_id}/resume", {}).status_code == 429
        with full_disk(host):
            assert [sandbox.kill() for sandbox in (damaged, *whole)] == [True] * 4
            assert [item["sandboxID"] for item in host.api("GET", "/v2/sandboxes").json()] == [occupant.sandbox_id]
            assert running_vms(host) == 1
            occupant.kill()
            baseline.wait_for_return()
