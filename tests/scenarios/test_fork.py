"""Fork."""

import httpx
import pytest
from e2b import Sandbox, SandboxException

from tests.hosts.keeper import guest_request
from tests.scenarios.shell import at_once, run


def test_forks_share_the_past_and_nothing_after_it(host, sandbox, keeper, amount):
    keeper.grow(512, 512)
    run(sandbox, "date -s 2001-01-01", user="root")  # so a child cannot have the right time by inheritance
    count = amount(4, 16, lab=(2, 6))
    children = sandbox.fork(count=count, timeout=3600)
    assert [type(child) for child in children] == [Sandbox] * count

    randomness = set()
    for child in children:
        before = float(host.run("date", "+%s.%N"))
        first = run(child, "echo $EPOCHREALTIME $E2B_SANDBOX_ID $HOSTNAME; od -An -N16 -tx8 /dev/urandom")
        now, sandbox_id, name, *random = first.split()
        assert before - 1 < float(now) < float(host.run("date", "+%s.%N")) + 1
        assert sandbox_id == name == child.sandbox_id
        randomness.add(tuple(random))
    assert len(randomness) == count

    family = [sandbox, *children]
    tokens = [host.api("GET", f"/sandboxes/{each.sandbox_id}").json()["envdAccessToken"] for each in family]
    assert len(set(tokens)) == len({each.sandbox_id for each in family}) == count + 1
    with_parents_token = guest_request(host, children[0].sandbox_id, 49983, **{"X-Access-Token": tokens[0]})
    assert httpx.get(f"{host.url}/files?path=/etc/passwd", **with_parents_token).status_code == 401

    keepers = [keeper.copy(each.sandbox_id) for each in family]
    at_once(lambda each: each.grow(256, 256), keepers)
    assert len({each.memory[-1] for each in keepers}) == count + 1
    at_once(lambda each: each.verify(), keepers)


@pytest.mark.portable
def test_one_child_fails_alone(host, sandbox, amount):
    count = amount(2, 8, lab=None)
    host.empty_pool()
    host.run("touch", host.runtime / "netns/2")
    children = sandbox.fork(count=count)
    assert sorted(type(child).__name__ for child in children) == ["Sandbox"] * (count - 1) + ["SandboxException"]
    assert all(each.is_running() for each in (sandbox, *children) if not isinstance(each, SandboxException))


@pytest.mark.portable
def test_a_paused_sandbox_forks_and_stays_paused(host):
    sandbox = host.create(metadata={"task": "7"}, envs={"SEED": "1"})
    sandbox.files.write("/dev/shm/kept", "in memory")
    sandbox.pause()
    (child,) = sandbox.fork()
    assert run(child, "cat /dev/shm/kept; echo $SEED") == "in memory1\n"
    assert child.get_info().metadata == {"task": "7"}
    assert not sandbox.is_running()


@pytest.mark.portable
@pytest.mark.parametrize("count", [0, 101])
def test_the_count_is_bounded(host, count):
    reply = host.api("POST", "/sandboxes/any/fork", {"count": count})
    assert reply.status_code == 400
    assert "count" in reply.json()["message"]


@pytest.mark.portable
@pytest.mark.full
def test_a_hundred_children(host, sandbox):
    reply = host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/fork", {"count": 100, "timeout": 3600})
    assert len({outcome["sandbox"]["sandboxID"] for outcome in reply.json()}) == 100
