"""`agentenv bench`, and the reply header that it takes its phases from."""

import json
import os
import signal
import subprocess

import pytest

from tests.hosts.host import AGENTENV

pytestmark = pytest.mark.full_in_lab

OPERATIONS = ["create", "exec", "pause", "resume", "snapshot", "fork", "rollback", "kill"]


def holdings(host):
    return host.states(), host.api("GET", "/snapshots").json()


def test_every_operation_is_timed_by_phase_and_only_its_own_sandboxes_go(host, sandbox, amount):
    count = amount(2, 5, lab=(2, 2))
    report = json.loads(host.cli("bench", "--count", str(count), "--concurrency", "2", "--json").stdout)
    operations = report["operations"]
    assert list(operations) == OPERATIONS
    assert report["emulated"] == ("warn  qemu: KVM" in host.run("agentenv", "doctor") and not host.production)
    for name, figures in operations.items():
        assert figures["samples"] == count
        assert 0 < figures["p50_ms"] <= figures["p95_ms"] <= figures["p99_ms"]
        # A part cannot outlast its whole, as it would with the time of the request beside it added.
        assert all(phase["p99_ms"] <= figures["p99_ms"] for phase in figures["phases"].values()), name
    for name in ("create", "resume", "fork", "rollback"):
        assert operations[name]["phases"]["greeting"]["p50_ms"] > 0
    for name in ("pause", "snapshot", "fork"):
        assert operations[name]["phases"]["freeze"]["p50_ms"] >= operations[name]["phases"]["save"]["p50_ms"] > 0
    assert "greeting" not in operations["pause"]["phases"]
    assert holdings(host) == ({sandbox.sandbox_id: "running"}, [])


def test_a_failure_is_explained_and_leaves_nothing(host):
    assert "'absent'" in host.refusal("bench", "--template", "absent")
    assert "the command 'false' failed" in host.refusal("bench", "--command", "false")
    assert holdings(host) == ({}, [])


@pytest.mark.parametrize("interrupt", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_an_interrupt_leaves_nothing(host, interrupt):
    argv = ["env", "--default-signal=INT", AGENTENV, "bench"]  # a shell's background job ignores it
    with subprocess.Popen(argv, env=os.environ | host.client_environment(), stderr=subprocess.PIPE) as bench:
        try:
            host.wait(lambda: host.api("GET", "/snapshots").json(), 60)  # so its fork is under way
        finally:
            bench.send_signal(interrupt)
        assert bench.communicate()[1].endswith(b"Aborted!\n")
    assert holdings(host) == ({}, [])
