"""Sandboxes do not depend on the agent being alive."""

import pytest

from tests.hosts.census import running_vms
from tests.hosts.keeper import Keeper
from tests.scenarios.shell import run


def test_a_new_agent_adopts_what_runs_and_keeps_what_is_paused(host, sandbox, keeper):
    keeper.grow(256, 256)
    (paused,) = sandbox.fork(timeout=3600)
    of_paused = keeper.copy(paused.sandbox_id)
    paused.pause()
    keeper.grow(256, 256)
    before = sandbox.get_info()

    host.restart_agent(crash=True)
    assert sandbox.get_info() == before
    assert running_vms(host) == 1
    sandbox.pause()
    for each, expected in ((sandbox, keeper), (paused, of_paused)):
        each.connect()
        expected.verify()


@pytest.mark.portable
def test_a_new_agent_removes_what_died_or_was_half_made_and_keeps_deadlines(host):
    dead, half_made, expiring = host.create(), host.create(), host.create()
    expiring.set_timeout(2)
    host.stop_agent(crash=True)
    host.sh('kill -9 "$(cut -d" " -f1 "$1")"', host.runtime / f"processes/agentenv-vm-{dead.sandbox_id}")
    host.sql("DELETE FROM sandboxes WHERE id = ?", half_made.sandbox_id)
    host.start_agent()
    host.wait(lambda: host.api("GET", "/v2/sandboxes").json() == [] and running_vms(host) == 0)


@pytest.mark.full_in_lab
def test_a_paused_sandbox_survives_a_restart_of_the_host(host, sandbox, keeper):
    keeper.grow(1024, 1024)
    sandbox.pause()
    host.restart_machine()
    sandbox.connect()
    keeper.verify()


@pytest.mark.portable
def test_without_systemd_the_agent_replaces_a_dead_block_server(host, sandbox):
    host.sh('kill -9 "$(cut -d" " -f1 "$1")"', host.runtime / "processes" / host.block_server_unit)
    fresh = host.create()
    Keeper.start(host, fresh).verify()
    assert run(fresh, "echo alive") == "alive\n"
    sandbox.kill()
