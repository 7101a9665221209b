"""However a sandbox ends, nothing of it remains."""

import pytest
from e2b import SandboxNotFoundException

from tests.scenarios.shell import run


def _kill(sandbox):
    assert sandbox.kill()


def _expire(sandbox):
    sandbox.set_timeout(1)


def _crash(sandbox):
    run(sandbox, "(sleep 1; echo b >/proc/sysrq-trigger) &", user="root")


@pytest.mark.parametrize("end", [_kill, _expire, _crash])
def test_nothing_remains(host, baseline, sandbox, end):
    run(sandbox, "echo data >file; sync")
    kinds = {entry.split()[0] for entry in baseline.surplus()}
    assert kinds >= {"process", "mount", "file", "export", *(["unit", "ublk"] if host.production else ["FUSE"])}
    # A namespace that a stray socket keeps alive is in no list, but it keeps the other end of this link alive.
    host.sh('ip link add canary type veth peer name inside netns "$(echo "$1"/netns/*)"', host.runtime)
    assert "link canary" in "".join(baseline.surplus())

    end(sandbox)
    host.wait(lambda: not sandbox.is_running())
    baseline.wait_for_return()
    assert not sandbox.kill()
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()


@pytest.mark.portable
def test_a_longer_timeout_replaces_a_shorter_one(host):
    kept, witness = host.create(timeout=2), host.create(timeout=3)
    kept.set_timeout(600)
    host.wait(lambda: not witness.is_running())
    assert kept.is_running()


@pytest.mark.parametrize("obstacle", ["netns/0", "jails/0/vm/tools.disk/in-the-way"])
def test_a_create_that_fails_half_way_is_undone(host, obstacle):
    host.sh('mkdir -p "$(dirname "$1")"; touch "$1"', host.runtime / obstacle)
    reply = host.api("POST", "/v2/sandboxes", {"templateID": "base"})
    assert reply.status_code == reply.json()["code"] == 500
    assert reply.json()["message"].startswith("cannot ")
    assert host.api("GET", "/v2/sandboxes").json() == []
