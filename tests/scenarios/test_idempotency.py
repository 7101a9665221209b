"""Retries with an Idempotency-Key are harmless, also across a crash of the agent."""

import random
import time
import uuid
from functools import partial

import httpx
import pytest
from e2b import SandboxException

from tests.hosts.census import running_vms
from tests.hosts.host import API_KEY
from tests.scenarios.shell import at_once, run

pytestmark = pytest.mark.full_in_lab


def test_the_sdks_key_gives_the_same_working_sandbox(host):
    key = str(uuid.uuid4())
    first = host.create(idempotency_key=key, envs={"WORD": "once"})
    again = host.create(idempotency_key=key, envs={"WORD": "once"})
    assert (again.sandbox_id, run(again, "echo $WORD").strip()) == (first.sandbox_id, "once")
    with pytest.raises(SandboxException, match=r"409.*another request"):
        host.create(idempotency_key=key, envs={"WORD": "twice"})
    first.kill()
    with pytest.raises(SandboxException, match="reason=killed"):
        host.create(idempotency_key=key, envs={"WORD": "once"})
    assert host.states() == {}


def test_creates_sent_three_times_while_the_agent_is_killed_leave_one_sandbox_each(host, amount, record_property):
    """They come in batches, each of which is then paused as a group, so that a small host holds them all."""
    total, size = amount((8, 4), (100, 5), lab=((4, 2), (100, 4)))
    seeded, run_id, broken_off, made, batch_s = random.Random(1), uuid.uuid4().hex, [], set(), None

    def create(number):
        body = {"templateID": "base", "timeout": 3600, "metadata": {"run": run_id, "number": str(number)}}
        headers = {"X-API-Key": API_KEY, "Idempotency-Key": f"{run_id}-{number}"}

        def attempt():
            try:
                reply = host.api("POST", "/v2/sandboxes", body, headers=headers)
            except httpx.TransportError as error:
                broken_off.append(isinstance(error, httpx.ReadError | httpx.RemoteProtocolError))
                return None
            return reply.status_code not in (429, 502, 503) and reply.raise_for_status().json()

        return host.wait(attempt, 300, "a reply")

    def crash(delay_s):
        time.sleep(delay_s)
        host.restart_agent(crash=True)

    for batch, first in enumerate(range(0, total, size)):
        numbers, started = range(first, first + size), time.monotonic()
        steps = [partial(create, number) for number in (*numbers, *numbers)]
        if batch % 2:
            steps.append(partial(crash, seeded.uniform(0.1, 0.9) * batch_s))
        replies = at_once(lambda step: step(), steps)[: 2 * size]
        batch_s = time.monotonic() - started
        assert replies[:size] == replies[size:] == at_once(create, numbers)
        made |= {reply["sandboxID"] for reply in replies}
        assert host.api("POST", "/groups/pause", {"metadata": {"run": run_id}}).json()["complete"]

    listed = host.api("GET", "/v2/sandboxes?limit=1000").json()
    assert sorted(int(each["metadata"]["number"]) for each in listed) == list(range(total))
    assert {each["sandboxID"] for each in listed} == made
    host.empty_pool()
    host.wait(lambda: running_vms(host) == 0, what="no VM is left")
    record_property("requests that a crash broke off", sum(broken_off))
    assert total < 100 or sum(broken_off) >= 10
    assert host.agentenv("group", "kill", "-m", f"run={run_id}").count(" done ") == total
