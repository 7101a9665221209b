"""Workers carry guests' traffic, so a stream depends on its worker and not on the agent."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import SandboxNotRunningException

from agentenv_host.plugin.runtime import tag_of
from tests.hosts.keeper import guest_request
from tests.hosts.proxy_workers import start_all_workers, worker_pids
from tests.scenarios.shell import run

CHECKSUM = "python3 -IS -c 'import sys, zlib; print(zlib.crc32(sys.stdin.buffer.read()))'"


def waiting_command(sandbox):
    return sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)


@pytest.mark.full_in_lab
def test_streams_go_on_across_a_stop_and_a_crash_of_the_agent_and_still_end_with_their_reason(host, sandbox, amount):
    size_mib = amount(16, 96, lab=(None, 8))
    checksum = int(run(sandbox, f"seq 100000000 | head -c {size_mib}M | tee big | {CHECKSUM}"))
    paused, killed = host.create(), host.create()
    answered, *doomed = map(waiting_command, (sandbox, paused, killed))
    download = iter(sandbox.files.read("big", format="stream"))
    received = zlib.crc32(next(download))
    before = worker_pids(host)

    host.restart_agent()
    host.stop_agent(crash=True)
    try:
        for chunk in download:
            received = zlib.crc32(chunk, received)
    finally:
        host.start_agent()
    assert received == checksum

    answered.send_stdin("it\n")
    assert answered.wait().stdout == "got it\n"
    paused.pause()
    killed.kill()
    for command, reason in zip(doomed, ("it is paused", "reason=killed"), strict=True):
        with pytest.raises(SandboxNotRunningException, match=reason):
            command.wait()
    host.wait(lambda: not set(before) & set(worker_pids(host)), what="the earlier agent's workers exit")


@pytest.mark.full
def test_a_stream_whose_vm_ended_while_no_agent_ran_ends_with_the_reason(host, sandbox):
    command = waiting_command(sandbox)
    host.stop_agent(crash=True)
    host.run("kill", "-9", host.pid_of(f"agentenv-vm-{sandbox.sandbox_id}"))
    host.start_agent()
    with pytest.raises(SandboxNotRunningException, match="host_fault=true"):
        command.wait()


@pytest.mark.full_in_lab
def test_a_worker_that_is_killed_takes_its_streams_with_it_and_is_replaced(host, sandbox, keeper):
    killed = start_all_workers(host, sandbox)
    with httpx.stream("GET", f"{host.url}/stream", **guest_request(host, sandbox.sandbox_id)) as stream:
        host.run("kill", "-9", *killed)
        with pytest.raises(httpx.TransportError):
            stream.read()
    host.wait(lambda: not host.run("ls", host.runtime / "proxy"), what="the agent clears up")
    assert run(sandbox, "echo again") == "again\n"
    assert worker_pids(host)


@pytest.mark.production
@pytest.mark.full
def test_a_worker_is_a_unit_that_systemctl_can_stop(host, sandbox):
    def units():
        listed = host.run("systemctl", "list-units", "--plain", "--no-legend", f"agentenv-proxy-{tag_of(host.home)}-*")
        return [line.split()[0] for line in listed.splitlines()]

    pids = start_all_workers(host, sandbox)
    assert sorted(map(host.pid_of, units())) == sorted(pids)
    host.run("systemctl", "stop", *units())
    assert run(sandbox, "echo again") == "again\n"
    assert units()


@pytest.mark.portable
@pytest.mark.full
def test_a_request_that_comes_during_a_pause_waits_and_resumes_the_sandbox(host):
    sandbox = host.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    run(sandbox, "yes | head -c 100M >/dev/shm/slow-to-capture")
    with httpx.Client(**guest_request(host, sandbox.sandbox_id, 49983)) as client, ThreadPoolExecutor(1) as background:
        command = waiting_command(sandbox)  # so that a worker holds a lease
        client.get(f"{host.url}/health").raise_for_status()
        pausing = background.submit(sandbox.pause)
        host.wait(lambda: pausing.done() or 'state="pausing"} 1' in host.api("GET", "/metrics").text)
        client.get(f"{host.url}/health").raise_for_status()
        pausing.result()
    assert sandbox.get_info().state == "running"
    command.disconnect()


@pytest.mark.portable
@pytest.mark.full
def test_without_workers_the_agent_carries_the_traffic(host):
    with host.configured(proxy={"workers": 0}):
        assert run(host.create(), "echo hi") == "hi\n"
        assert not worker_pids(host)
