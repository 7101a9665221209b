"""Operations sent together end as some serial order of them would.

A seeded walk sends batches to a real sandbox, and keeps the set of model states that could explain every
reply so far. The guest holds a mark, in memory and on disk, that tells which past it has.
"""

import itertools
import random
from datetime import UTC, datetime
from typing import NamedTuple

import pytest
from e2b import Sandbox

from tests.hosts.census import running_vms
from tests.scenarios.shell import at_once

OPERATIONS = ("pause", "resume", "connect", "fork", "rollback", "expire", "kill")
WEIGHTS = (4, 3, 2, 2, 2, 2, 1)
MARKED_PATHS = ("/dev/shm/mark", "/home/user/mark")


class Model(NamedTuple):
    state: str
    mark: str
    due: bool = False


def step(model, operation, on_timeout):
    """The next model, and the reply: a status, and for a fork the child's mark."""
    running = model.state == "running"
    if operation == "timer":
        ended = Model("paused" if on_timeout == "pause" else "gone", model.mark)
        return (ended if running and model.due else model), None
    if model.state == "gone":
        return model, 404
    match operation:
        case "pause" if running:
            return Model("paused", model.mark), 204
        case "resume" | "connect" if not running:
            return Model("running", model.mark), 201
        case "connect":
            return model._replace(due=False), 200
        case "expire" if running:
            return model._replace(due=True), 204
        case "fork":
            return model, (201, model.mark)
        case "rollback":
            return model._replace(mark="origin"), 204
        case "kill":
            return Model("gone", model.mark), 204
    return model, 409


def explanations(models, replies, on_timeout):
    """Where each serial order ends that gives these replies. A timer may fire after each expire."""
    timers = [("timer", None)] * sum(operation == "expire" for operation, _ in replies)
    found = set()
    for start, order in itertools.product(models, set(itertools.permutations([*replies, *timers]))):
        model = start
        for operation, seen in order:
            model, reply = step(model, operation, on_timeout)
            if reply != seen:
                break
        else:
            if not (model.state == "running" and model.due):
                found.add(model)
    return found


def test_the_model_rejects_what_no_serial_order_gives():
    running = [Model("running", "a")]
    assert not explanations(running, [("pause", 204), ("pause", 204)], "kill")
    assert not explanations(running, [("fork", (201, "origin")), ("kill", 204)], "kill")
    assert explanations(running, [("expire", 204), ("pause", 404)], "kill") == {Model("gone", "a")}


def _read_mark(sandbox):
    (mark,) = {sandbox.files.read(path) for path in MARKED_PATHS}
    return mark


def _write_mark(sandbox, mark):
    for path in MARKED_PATHS:
        sandbox.files.write(path, mark)


def _send(host, sandbox, operation):
    method, path, body = {
        "pause": ("POST", "/pause", {}),
        "resume": ("POST", "/resume", {"timeout": 3600}),
        "connect": ("POST", "/connect", {"timeout": 3600}),
        "fork": ("POST", "/fork", {"timeout": 3600}),
        "rollback": ("POST", "/rollback", {"snapshotID": "origin"}),
        "expire": ("POST", "/timeout", {"timeout": 0}),
        "kill": ("DELETE", "", None),
    }[operation]
    reply = host.api(method, f"/sandboxes/{sandbox.sandbox_id}{path}", body)
    if (operation, reply.status_code) != ("fork", 201):
        return operation, reply.status_code
    with Sandbox.connect(reply.json()[0]["sandbox"]["sandboxID"], **host.sdk_options()) as child:
        return operation, (201, _read_mark(child))


def _settled_state(host, sandbox):
    reply = host.api("GET", f"/sandboxes/{sandbox.sandbox_id}")
    if reply.status_code == 404:
        return "gone"
    info = reply.json()
    ends_in = datetime.fromisoformat(info["endAt"]) - datetime.now(UTC)
    return None if info["state"] == "running" and ends_in.total_seconds() < 600 else info["state"]


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.full)])
def test_batches_of_operations_are_serialisable(host, sandbox, amount, seed):
    rng = random.Random(seed)
    _write_mark(sandbox, "origin")
    sandbox.create_snapshot(name="origin")
    sandbox.kill()

    state = "gone"
    for number in range(amount(12, 60, lab=(3, 12))):
        if state == "gone":
            on_timeout = rng.choice(["kill", "pause", "pause"])
            sandbox = host.create("origin", lifecycle={"on_timeout": on_timeout})
            state, models = "running", {Model("running", "origin")}
        if state == "running":
            assert Model("running", _read_mark(sandbox)) in models
            _write_mark(sandbox, str(number))
            models = {Model("running", str(number))}

        batch = rng.choices(OPERATIONS, WEIGHTS, k=rng.randint(2, 5)) if number else rng.sample(OPERATIONS, 7)
        replies = at_once(lambda operation, target=sandbox: _send(host, target, operation), batch)
        state = host.wait(lambda target=sandbox: _settled_state(host, target))
        before, models = models, {model for model in explanations(models, replies, on_timeout) if model.state == state}
        assert models, f"no order leads from {before} through {replies} to {state}"
        host.wait(lambda wanted=state == "running": running_vms(host) == wanted)
