"""Pause and resume."""

import time
from datetime import timedelta

import pytest
from e2b import SandboxException, SandboxNotRunningException, SandboxState

from tests.hosts.keeper import Keeper
from tests.scenarios.shell import boot_mark, run


def _state(sandbox):
    return sandbox.get_info().state


def test_memory_and_unsynced_files_survive_rounds_of_pause_and_resume(sandbox, keeper, amount):
    booted = boot_mark(sandbox)
    for _ in range(amount(3, 10, lab=(2, 10))):
        keeper.grow(512, 512)
        assert sandbox.pause()
        sandbox.connect()
        keeper.verify()
    assert boot_mark(sandbox) == booted


def test_a_paused_sandbox_holds_no_process_device_or_network(host, baseline, sandbox):
    run(sandbox, "echo data >file; sync")
    assert sandbox.pause()
    assert not sandbox.pause()
    assert not sandbox.is_running()
    assert _state(sandbox) == SandboxState.PAUSED

    def is_layer(entry):
        return entry.startswith(f"file {host.home}/layers/") and entry.endswith(".lsmt")

    # A census may catch a file that the agent has open for a moment, to measure the host or to trim a cache.
    host.wait(lambda: all(map(is_layer, baseline.surplus())), 10, "nothing is left but layers")


@pytest.mark.full_in_lab
def test_a_disk_only_pause_keeps_unsynced_files_and_reboots(host, sandbox):
    booted = boot_mark(sandbox)
    sandbox.files.write("note", "not synced")
    sandbox.pause(keep_memory=False)
    assert host.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "filesystem"
    sandbox.connect()
    assert sandbox.files.read("note") == "not synced"
    assert boot_mark(sandbox) != booted

    # Its memory now has no parent, and must be captured whole.
    keeper = Keeper.start(host, sandbox)
    keeper.grow(256, 256)
    sandbox.pause()
    sandbox.connect()
    keeper.verify()


def test_a_timeout_pauses_and_traffic_resumes(host):
    sandbox = host.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("/dev/shm/kept", "in memory")
    sandbox.set_timeout(0)
    host.wait(lambda: _state(sandbox) == SandboxState.PAUSED)
    assert sandbox.files.read("/dev/shm/kept") == "in memory"
    assert _state(sandbox) == SandboxState.RUNNING


@pytest.mark.portable
def test_a_paused_sandbox_is_deleted_when_its_retention_ends(host):
    kept, dropped = host.create(), host.create()
    for sandbox in (kept, dropped):
        sandbox.set_paused_retention(3600)
        sandbox.pause()
    info = kept.get_info()
    assert info.paused_expires_at == info.end_at + timedelta(hours=1)

    # The SDK allows nothing under an hour.
    host.api("PUT", f"/sandboxes/{dropped.sandbox_id}/paused-retention", {"pausedRetentionSeconds": 1})
    host.wait(lambda: host.api("GET", f"/sandboxes/{dropped.sandbox_id}").status_code == 404)
    assert _state(kept) == SandboxState.PAUSED


@pytest.mark.portable
def test_a_command_can_be_attached_to_again_after_a_resume(sandbox):
    command = sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    sandbox.pause()
    with pytest.raises(SandboxNotRunningException):
        command.wait()
    sandbox.connect()
    again = sandbox.commands.connect(command.pid)
    sandbox.commands.send_stdin(command.pid, "it\n")
    assert again.wait().stdout == "got it\n"


@pytest.mark.portable
def test_the_clock_is_right_after_a_resume(sandbox):
    run(sandbox, "date -s 2001-01-01", user="root")
    sandbox.pause()
    sandbox.connect()
    before = time.time()
    assert before - 1 < float(run(sandbox, "date +%s.%N")) < time.time() + 1


@pytest.mark.portable
def test_a_paused_sandbox_whose_layer_is_damaged_says_so_and_can_be_killed(host, sandbox):
    sandbox.pause()
    snapshot = sandbox.create_snapshot()
    layer = host.api("GET", f"/snapshots/{snapshot.snapshot_id}").json()["memoryLayers"][-1]
    host.run("truncate", "--size=-8K", host.home / f"layers/{layer}.lsmt")
    with pytest.raises(SandboxException, match=f"{layer}.lsmt is damaged"):
        sandbox.connect()
    assert _state(sandbox) == SandboxState.PAUSED
    assert sandbox.kill()
