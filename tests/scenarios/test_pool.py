"""Spare slots save a start its work, and nothing about the sandbox shows that it had one."""

import time

import pytest
from e2b import Sandbox

from agentenv_host.plugin.server_timing import milliseconds_in
from agentenv_host.vm.pool import LOADED_FOR_S
from tests.hosts.internet import FIRST, PORT, internet_around
from tests.scenarios.shell import at_once, run


def create(host, template="base", **body):
    """The sandbox, and the phases of its create."""
    reply = host.api("POST", "/sandboxes", {"templateID": template, "timeout": 3600, **body}).raise_for_status()
    sandbox = Sandbox.connect(reply.json()["sandboxID"], timeout=3600, **host.sdk_options())
    return sandbox, milliseconds_in(reply.headers["Server-Timing"]).keys()


def waiting_vmm(host):
    """The id that the one spare VMM was started with."""
    assert host.spares()[1] == 1
    units = host.run("systemctl", "list-units", "--plain", "--no-legend", "agentenv-vm-*").splitlines()
    ids = {line.split()[0].removeprefix("agentenv-vm-").removesuffix(".service") for line in units}
    (spare,) = ids - host.states().keys()
    return spare


def test_each_stage_of_a_spare_saves_a_create_more(host):
    vmms = int(host.production)
    assert host.spares() == (0, 0, 0)
    first, phases = create(host)
    assert {"network", "disks", "vmm"} <= phases
    first.files.write("own", "first")

    assert host.spares() == (2, vmms, 0)
    promised = host.production and waiting_vmm(host)
    second, phases = create(host)
    assert ("network" in phases, "disks" in phases) == (False, True)
    assert promised in (False, second.sandbox_id)
    second.kill()

    assert host.spares()[1:] == (vmms, vmms)
    third, phases = create(host, envVars={"WHOSE": "third"})
    assert ("network" in phases, "disks" in phases) == (False, not host.production)
    before = time.time()
    name, sandbox_id, clock = run(third, "ls; echo $WHOSE $E2B_SANDBOX_ID; date +%s").split()
    assert (name, sandbox_id) == ("third", third.sandbox_id)
    assert before - 2 * host.scale <= int(clock) <= time.time() + 2 * host.scale

    third.files.write("own", "third")
    third.pause()
    host.spares()
    reply = host.api("POST", f"/sandboxes/{third.sandbox_id}/resume", {"timeout": 3600}).raise_for_status()
    assert "network" not in milliseconds_in(reply.headers["Server-Timing"])
    assert [each.files.read("own") for each in (first, third)] == ["first", "third"]


@pytest.mark.portable
def test_a_pool_of_none_stays_empty_and_a_burst_outgrows_a_small_one(host):
    with host.pool_of(0):
        host.create()
        assert host.spares() == (0, 0, 0)
    host.create()
    assert host.spares() == (2, 0, 0)
    burst = at_once(lambda _: host.create(), range(5))
    assert at_once(lambda each: run(each, "echo $E2B_SANDBOX_ID").strip(), burst) == [each.sandbox_id for each in burst]
    assert host.spares() == (2, 0, 0)


@pytest.mark.portable
def test_a_sandbox_has_its_own_policy_whatever_its_spare_was_made_with(host):
    with internet_around(host):
        host.create()
        for is_open in (False, False, False, True):
            host.spares()
            sandbox, phases = create(host, allow_internet_access=is_open)
            assert "network" not in phases
            assert run(sandbox, f"read -r </dev/tcp/{FIRST}/{PORT} && echo -n reached; true") == "reached" * is_open


@pytest.mark.production
@pytest.mark.full
def test_a_vmm_that_was_started_ahead_gets_its_sandboxs_limits(host, sandbox):
    promised = waiting_vmm(host)
    host.reload(sandboxes={"disk_requests_per_s": 4321})
    try:
        assert host.create().sandbox_id == promised
    finally:
        host.reload()
    group = host.run("systemctl", "show", "--property=ControlGroup", "--value", f"agentenv-vm-{promised}").strip()
    number = host.run("stat", "-c", "%Hr:%Lr", f"/proc/{host.pid_of(f'agentenv-vm-{promised}')}/root/vm/root.disk")
    (limits,) = host.run("cat", f"/sys/fs/cgroup{group}/io.max").splitlines()
    assert limits.startswith(f"{number.strip()} ")
    assert limits.endswith("riops=4321 wiops=4321")


@pytest.mark.production
@pytest.mark.full
def test_a_vmm_that_died_waiting_is_replaced_and_a_refused_create_leaves_the_next_one_waiting(host, sandbox):
    doomed = waiting_vmm(host)
    host.run("systemctl", "kill", "--signal=KILL", f"agentenv-vm-{doomed}")
    host.wait(lambda: not host.pid_of(f"agentenv-vm-{doomed}"))
    assert run(host.create(), "echo $E2B_SANDBOX_ID") == f"{doomed}\n"

    host.empty_pool()
    host.create()
    promised = waiting_vmm(host)
    assert host.api("POST", "/sandboxes", {"templateID": "absent"}).status_code == 404
    assert waiting_vmm(host) == promised


@pytest.mark.production
@pytest.mark.full
def test_a_loaded_vmm_is_not_used_once_its_name_means_another_snapshot(host, sandbox, keeper):
    sandbox.create_snapshot(name="moving")
    host.spares()
    for _ in range(2):
        host.create("moving").kill()
    assert host.spares()[1:] == (1, 1)
    keeper.grow(256, 256)
    sandbox.create_snapshot(name="moving")
    promised = waiting_vmm(host)
    assert host.create("moving").sandbox_id == promised
    keeper.copy(promised).verify()


@pytest.mark.production
@pytest.mark.full
def test_a_loaded_vmm_is_given_up_before_its_guest_could_mind_the_wait(host):
    for _ in range(2):
        host.create().kill()
    assert host.spares()[1:] == (1, 1)
    host.wait(lambda: host.spares()[1:] == (1, 0), 2 * LOADED_FOR_S)
