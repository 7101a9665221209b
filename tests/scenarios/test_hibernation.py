"""An idle sandbox gives up its VM, and its client cannot tell."""

import time

import pytest
from e2b import SandboxState

from tests.hosts.census import running_vms
from tests.hosts.keeper import Keeper
from tests.scenarios.shell import at_once, boot_mark, run


def sleepy(host, after_s=1, **options):
    return host.create(metadata={"agentenv.hibernateAfterSeconds": str(after_s)}, **options)


def is_hibernated(host, sandbox):
    return host.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["hibernated"]


def wait_for_hibernation(host, sandbox):
    host.wait(lambda: is_hibernated(host, sandbox))


def test_the_next_request_wakes_it(host):
    sandbox = sleepy(host, 3 if host.emulated_twice else 1)
    keeper, mark, end_at = Keeper.start(host, sandbox), boot_mark(sandbox), sandbox.get_info().end_at
    keeper.grow(256, 256)
    wait_for_hibernation(host, sandbox)
    host.wait(lambda: running_vms(host) == 0)
    assert sandbox.get_info().state is SandboxState.RUNNING
    host.wait(lambda: host.node()["sandboxHibernatedCount"] == 1)  # once the agent too has seen the VMM end
    assert at_once(boot_mark, [sandbox] * 3) == [mark] * 3

    wait_for_hibernation(host, sandbox)
    keeper.verify()
    assert sandbox.get_info().end_at == end_at


@pytest.mark.portable
def test_work_keeps_it_awake_and_so_does_not_asking(host, sandbox):
    waiting, computing, refusing = sleepy(host), sleepy(host), sleepy(host, 0)
    command = waiting.commands.run("sleep 1000", background=True, timeout=0)
    command.disconnect()
    run(computing, "yes >/dev/null &")
    wait_for_hibernation(host, sleepy(host, 3))
    assert [is_hibernated(host, each) for each in (sandbox, waiting, computing, refusing)] == [False] * 4

    command.kill()
    run(computing, "pkill yes")
    wait_for_hibernation(host, waiting)
    wait_for_hibernation(host, computing)
    reply = host.api("POST", "/sandboxes", {"templateID": "base", "metadata": {"agentenv.hibernateAfterSeconds": "-1"}})
    assert reply.status_code == 400


@pytest.mark.portable
def test_every_operation_works_on_one_that_is_hibernated(host):
    with host.configured(sandboxes={"hibernate_after_s": 1}):
        sandbox = host.create()
        sandbox.files.write("/dev/shm/word", "first")
        wait_for_hibernation(host, sandbox)
        assert "hibernated" in host.agentenv("ls")
    assert is_hibernated(host, sandbox), "after a restart of the agent too"
    (child,) = sandbox.fork(timeout=3600)
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.set_timeout(1000)
    assert (is_hibernated(host, sandbox), child.files.read("/dev/shm/word")) == (True, "first")
    sandbox.pause()
    assert (is_hibernated(host, sandbox), sandbox.get_info().state) == (False, SandboxState.PAUSED)
    assert sandbox.connect().files.read("/dev/shm/word") == "first"

    other, expiring = sleepy(host), sleepy(host)
    wait_for_hibernation(host, other)
    assert host.api("POST", f"/sandboxes/{other.sandbox_id}/rollback", {"snapshotID": snapshot}).status_code == 204
    assert other.files.read("/dev/shm/word") == "first"
    wait_for_hibernation(host, expiring)
    expiring.set_timeout(1)
    host.wait(lambda: host.api("GET", f"/sandboxes/{expiring.sandbox_id}").status_code == 404)


@pytest.mark.portable
@pytest.mark.full
def test_no_request_is_lost_to_a_hibernation_that_is_just_beginning(host):
    sandbox = sleepy(host)
    for step in range(30):
        time.sleep(1 + step / 25)
        assert run(sandbox, "echo >>lines; wc -l <lines") == f"{step + 1}\n"
    assert host.log().count("is hibernated") > 3
