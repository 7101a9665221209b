"""Hosts that boot each template, as the first release did, and `agentenv setup`, which replaces its guest."""

import pytest
from click.testing import CliRunner

from agentenv_host.cli import host_commands, log_handlers
from agentenv_host.cli.setup import Setup
from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.manifest import Size
from agentenv_host.state.home import HomeInUseError
from tests.orchestration.atomicity import perform
from tests.orchestration.contents import contents_of, write
from tests.orchestration.in_memory.guest import FIRST_KERNEL
from tests.orchestration.in_memory.vmm import InMemoryVmm
from tests.orchestration.operations import Create, Fork, Pause, Resume, Snapshot, drive

DRIVES = drive("/copy"), drive("/data", read_only=True)
HOSTS = {
    "the first release's guest": lambda sim, patch: sim.install_guest(FIRST_KERNEL),
    "a VMM that cannot change disks": lambda sim, patch: patch.setattr(InMemoryVmm, "changes_disks", False),
    "storage that its VMM cannot truncate": lambda sim, patch: patch.setattr(InMemoryVmm, "truncates_disks", True),
}


@pytest.fixture(params=HOSTS)
def old_host(request, sim, monkeypatch):
    HOSTS[request.param](sim, monkeypatch)


def succeed(sim, *operations):
    attempts = perform(sim, *operations)
    assert [attempt.succeeded for attempt in attempts] == [True] * len(operations)
    return [attempt.result for attempt in attempts]


def set_up(sim):
    sim.run(Setup(sim.agent).run, lambda line: None)


def test_each_template_is_booted_once_and_a_create_with_more_disks_boots(sim, old_host):
    sim.add_image("other")
    succeed(sim, Create(), Create(), Create("other"))
    assert (sim.calls.count("vmm.boot"), sim.captures()) == (2, (0, 2))
    (sandbox_id,) = succeed(sim, Create(disk_mib=2, drives=DRIVES))
    write(sim, sandbox_id)
    succeed(sim, Fork(sandbox_id))
    assert (sim.calls.count("vmm.boot"), sim.captures()) == (3, (0, 2))


def test_a_snapshot_takes_no_more_disks_but_may_be_asked_for_the_size_that_it_has(sim, old_host):
    contents = write(sim, sandbox_id := sim.do(Create()))
    sim.do(Snapshot(sandbox_id))
    for options in ({"disk_mib": 2}, {"drives": DRIVES}):
        with pytest.raises(ConflictError, match="too old"):
            sim.do(Create("saved", **options))
    assert contents_of(sim, sim.do(Create("saved", disk_mib=contents.disk_mib))) == contents


def test_after_setup_new_sandboxes_share_a_guest_and_those_of_the_first_release_keep_theirs(sim):
    sim.install_guest(FIRST_KERNEL)
    sim.add_image("other")
    ids = running, paused, rebooted = succeed(sim, Create("other"), Create(drives=DRIVES), Create(drives=DRIVES))
    for each in ids:
        write(sim, each)
    succeed(sim, Snapshot(running), Pause(paused), Pause(rebooted, memory=False))

    set_up(sim)
    sim.restart()
    sim.run(sim.agent.node.collect_garbage, emptying_cache=False)
    sim.calls.made.clear()
    succeed(sim, Fork(running), Resume(paused), Create("saved"), Create("other", drives=DRIVES))
    assert (sim.calls.count("vmm.boot"), sim.captures()) == (0, (1, 1))
    succeed(sim, Resume(rebooted))
    assert [sim.vmm_of(each).guest.kernel == FIRST_KERNEL for each in ids] == [True, True, False]


@pytest.mark.parametrize("changes_disks", [True, False])
def test_setup_beside_an_agent_says_ready_only_once_the_sizes_are_prepared(sim, monkeypatch, changes_disks):
    monkeypatch.setattr(InMemoryVmm, "changes_disks", changes_disks)
    monkeypatch.setattr(host_commands, "_load", lambda: (sim.config, PluginManager([sim.plugin])))
    monkeypatch.setattr(log_handlers, "start_logging", lambda level: None)
    set_up(sim)
    assert CliRunner().invoke(host_commands.setup).exit_code == 0

    sim.configure("templates", prepared_sizes=[Size(cpu_count=sim.config.sandboxes.cpu_count, memory_mib=256)])
    assert isinstance(CliRunner().invoke(host_commands.setup).exception, HomeInUseError)
    set_up(sim)
    assert CliRunner().invoke(host_commands.setup).exit_code == 0
    sim.calls.made.clear()
    sim.do(Create(memory_mib=256))
    assert sim.calls.count("vmm.boot") == 0
