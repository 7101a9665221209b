"""Every change has its event, and every event reaches its webhook, wherever the agent or the receiver fails."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from contextlib import suppress
from ipaddress import IPv4Network

import pytest

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.outbox import Outbox
from agentenv_host.state.database import Database
from agentenv_plugins.events import event_table, hooks, outbox, queue, sender, webhook_routes, webhook_store, webhooks
from agentenv_plugins.events.receiver import TIMEOUT_S, Failure
from tests.hosts.webhooks import kind_of, registration
from tests.orchestration.api import Api
from tests.orchestration.atomicity import perform
from tests.orchestration.census import assert_nothing_is_left
from tests.orchestration.contents import snapshot_names
from tests.orchestration.in_memory.calls import Kind
from tests.orchestration.operations import Create, Fork, Hibernate, Kill, Pause, Request, Resume, Snapshot
from tests.orchestration.simulation import CrashedError, simulation
from tests.orchestration.test_each_call import faults_of, prepared

URL, OTHER_URL = "http://127.0.0.1/", "http://127.0.0.2/"
DOWN = Failure("it is down")
STATES = {
    (None, "created"): "running",
    ("running", "paused"): "paused",
    ("paused", "resumed"): "running",
    ("running", "forked"): "running",
    **{(state, kind): state for state in ("running", "paused") for kind in ("updated", "checkpointed")},
    **{(state, "killed"): "gone" for state in ("running", "paused")},
}


class Receivers:
    """In the place of the HTTP client, since the simulation has no sockets."""

    def __init__(self, sim):
        self._sim = sim
        self.got = defaultdict(list)
        self.tried_at = []
        self.answer = lambda event: None
        self.hanging = set()

    def __call__(self, webhook, *_):
        receivers = self

        class Client:
            async def post(self, body):
                return await receivers._post(webhook.url, json.loads(body))

            async def close(self):
                pass

        return Client()

    async def _post(self, url, event):
        await asyncio.sleep(TIMEOUT_S if url in self.hanging else 0.001)
        self._sim.calls.stop_if_dead()
        self.tried_at.append(self._sim.clock.now)
        if not (failure := DOWN if url in self.hanging else self.answer(event)):
            self.got[url].append(event)
        return failure

    def distinct(self, url=URL):
        return list({event["id"]: event for event in self.got[url]}.values())


@pytest.fixture
def plugins():
    return [hooks]


@pytest.fixture
def api(sim):
    return Api(sim)


@pytest.fixture
def receivers(sim, api, monkeypatch):
    for module in (event_table, outbox, queue, sender, webhook_routes, webhook_store):
        monkeypatch.setattr(module, "time", sim.clock)
    monkeypatch.setattr(webhooks, "Receiver", receivers := Receivers(sim))
    sim.configure("events", allowed_ranges=(IPv4Network("127.0.0.0/8"),))
    assert api.call("POST", "/events/webhooks", registration(URL)).status == 201
    yield receivers
    sim.restart()  # before the patches are undone
    for webhook in api.call("GET", "/events/webhooks").body:
        api.call("DELETE", f"/events/webhooks/{webhook['id']}")


def stored(sim):
    return [json.loads(body) for (body,) in sim.database.execute("SELECT body FROM events ORDER BY position")]


def by_sandbox(events):
    found = defaultdict(list)
    for event in events:
        found[event["sandbox_id"]].append(event)
    return found


def kinds(events):
    return [kind_of(event) for event in events]


def assert_events_tell_what_is_recorded(sim, events):
    states = {}
    for event in events:
        states[event["sandbox_id"]] = STATES[states.get(event["sandbox_id"]), kind_of(event)]
    recorded = {each.id: "paused" if each.paused else "running" for each in sim.records().values()}
    assert {sandbox_id: state for sandbox_id, state in states.items() if state != "gone"} == recorded


def checkpoints(events):
    return [event["event_data"]["snapshot_id"] for event in events if kind_of(event) == "checkpointed"]


def test_a_sandboxs_life_as_its_events_tell_it(sim, api, receivers):
    body = {"templateID": "base", "timeout": 100, "metadata": {"run": "7"}}
    path = f"/sandboxes/{(sandbox_id := api.call('POST', '/sandboxes', body).body['sandboxID'])}"
    api.call("POST", f"{path}/timeout", {"timeout": 200})
    api.call("POST", f"{path}/connect", {"timeout": 1})  # which changes nothing
    api.call("PUT", f"{path}/network", {"denyOut": ["0.0.0.0/0"]})
    sim.do(Hibernate(sandbox_id))
    sim.do(Request(sandbox_id))
    sim.do(Snapshot(sandbox_id))
    (child,) = sim.do(Fork(sandbox_id, 1))
    sim.wait(10)
    sim.do(Pause(sandbox_id))
    sim.wait(100)
    api.call("POST", f"{path}/resume", {"timeout": 20})
    sim.do(Pause(child))
    sim.do(Kill(child))
    sim.wait(30)

    assert by_sandbox(receivers.got[URL]) == by_sandbox(stored(sim))
    own, childs = (by_sandbox(stored(sim))[each] for each in (sandbox_id, child))
    assert kinds(own) == ["created", "updated", "updated", "checkpointed", "paused", "resumed", "killed"]
    assert kinds(childs) == ["created", "forked", "paused", "killed"]
    assert list(Counter(event["sandbox_execution_id"] for event in own).values()) == [5, 2]
    assert all(event["event_data"]["sandbox_metadata"] == {"run": "7"} for event in own + childs)
    assert (checkpoints(own), childs[1]["event_data"]["parent_sandbox_id"]) == (["saved:default"], sandbox_id)
    paused, expired, killed = (event["event_data"] for event in (own[4], own[6], childs[3]))
    assert [each["execution"]["execution_time"] // 1000 for each in (paused, expired, killed)] == [10, 20, 0]
    assert (expired["kill_reason"], killed["kill_reason"], killed["host_fault"]) == ("timeout", "request", False)
    assert (paused["execution"]["vcpu_count"], paused["execution"]["memory_mb"]) == (1, sim.config.sandboxes.memory_mib)


def test_a_sandbox_that_was_lost_while_no_agent_ran_has_its_event(sim, receivers):
    rebooted, damaged = sim.do(Create(boot=True)), sim.do(Create(boot=True))
    sim.crash()
    with sim.database:
        sim.database.execute("UPDATE sandboxes SET record = '{}' WHERE id = ?", (damaged,))
    sim.reboot()
    sim.wait(1)
    last = {key: events[-1]["event_data"] for key, events in by_sandbox(receivers.distinct()).items()}
    assert {key: (data["kill_reason"], data["host_fault"]) for key, data in last.items()} == {
        rebooted: ("node_lost", True),
        damaged: ("io_error", True),
    }


@pytest.mark.parametrize("kind", [Kind.CRASH, Kind.FAIL])
@pytest.mark.parametrize("case", ["create", "fork", "pause", "resume", "snapshot", "rollback", "kill"])
def test_there_is_an_event_exactly_if_its_change_was_made_whichever_call_is_the_last(sim, receivers, case, kind):
    for fault in faults_of(sim, case, kind):
        print(fault)  # the last one printed is the one that failed
        operation = prepared(sim, case)
        named = "SELECT build_id FROM templates WHERE name = 'saved'"
        before = len(stored(sim)), sim.database.execute(named).fetchall()
        sim.calls.armed.append(fault)
        perform(sim, operation)
        assert_events_tell_what_is_recorded(sim, events := stored(sim))
        assert len(checkpoints(events[before[0] :])) == (sim.database.execute(named).fetchall() != before[1])
        assert_nothing_is_left(sim)
    sim.wait(1)
    assert by_sandbox(receivers.distinct()) == by_sandbox(stored(sim))


def test_no_event_is_lost_over_200_operations_with_the_receiver_down_and_the_agent_killed(sim, receivers):
    chance, answered = random.Random(0), Counter()
    outages = {20: lambda _: DOWN, 90: lambda _: None, 120: lambda _: Failure("it answered 500", is_outage=False)}
    outages[160] = lambda _: DOWN if chance.random() < 0.5 else None

    def next_operation(number):
        if len(states := sim.states()) < 3:
            return Create(boot=True)
        sandbox_id = chance.choice(sorted(states))
        turn = Resume(sandbox_id) if states[sandbox_id] == "paused" else Pause(sandbox_id)
        return chance.choice([turn, turn, Kill(sandbox_id), Snapshot(sandbox_id, f"s{number}"), Fork(sandbox_id, 1)])

    for number in range(200):
        receivers.answer = outages.get(number, receivers.answer)
        task = sim.begin((operation := next_operation(number)).run, sim.agent)
        if number % 2:  # in the operation, in the delivery of its event, or before that has been noted
            sim.wait(chance.uniform(0, chance.choice([0.02, 0.1])))
        else:
            sim.finish(task)
        if task.done():
            answered[task.result() if isinstance(operation, Create) else operation.sandbox_id, type(operation)] += 1
        if number % 2:
            sim.restart()
        sim.wait(chance.choice([0, 0.052, 30]))
    receivers.answer = lambda _: None
    sim.wait(sender.RETRY_WAITS_S[3] + 100)

    events = sorted(receivers.distinct(), key=lambda event: (event["timestamp"], event["type"]))
    assert events == stored(sim)
    assert_events_tell_what_is_recorded(sim, events)
    assert {name.removesuffix(":default") for name in checkpoints(events)} == {
        name.removesuffix(":default") for name in snapshot_names(sim)
    }
    reported = {Create: "created", Pause: "paused", Resume: "resumed", Snapshot: "checkpointed", Kill: "killed"}
    owed = Counter({(key, reported[kind]): count for (key, kind), count in answered.items() if kind is not Fork})
    assert Counter((event["sandbox_id"], kind_of(event)) for event in events) >= owed
    assert 120 < answered.total() < 190, "some must be cut short, and most not"


def test_an_event_whose_delivery_was_not_noted_is_sent_again(sim, receivers):
    receivers.answer = lambda _: sim.calls.crash()
    with suppress(CrashedError):
        sim.do(Create(boot=True))
        sim.wait(1)
    receivers.answer = lambda _: None
    sim.restart()
    sim.wait(1)
    assert receivers.got[URL] == 2 * stored(sim)


def test_a_receiver_that_is_down_is_tried_ever_less_often_and_then_gets_all_in_order(sim, api, receivers):
    receivers.answer = lambda _: DOWN
    sandbox_id = sim.do(Create(boot=True))
    for timeout in range(3 * queue.BATCH):
        sim.run(sim.agent.orchestrator.set_timeout, sandbox_id, 100_000 + timeout)
    sim.wait(300)
    waits_s = [round(after - before) for before, after in zip(receivers.tried_at, receivers.tried_at[1:], strict=False)]
    assert waits_s == [1, 2, 4, 8, 15, 30, 60, 60, 60, 60]
    (backlog,) = api.call("GET", "/events/backlog").body
    assert (backlog["pending"], backlog["lastFailure"]) == (1 + 3 * queue.BATCH, "it is down")

    receivers.answer = lambda _: None
    sim.wait(61)
    assert receivers.got[URL] == stored(sim)
    (backlog,) = api.call("GET", "/events/backlog").body
    assert (backlog["pending"], backlog["lastFailure"]) == (0, None)


@pytest.mark.parametrize("failure", [DOWN, Failure("it answered 400", is_outage=False)])
def test_an_event_that_the_receiver_cannot_take_holds_up_no_other(sim, api, receivers, failure):
    refused = sim.do(Create(boot=True))
    receivers.answer = lambda event: failure if event["sandbox_id"] == refused else None
    sim.wait(0.5)
    sim.do(Kill(other := sim.do(Create(boot=True))))
    sim.wait(3)
    assert (list(by_sandbox(receivers.got[URL])), len(receivers.got[URL])) == ([other], 2)

    sim.wait(1000)
    receivers.answer = lambda _: None
    (webhook,) = api.call("GET", "/events/webhooks").body
    api.call("PATCH", f"/events/webhooks/{webhook['id']}", {"name": "mended"})
    sim.wait(1)
    assert by_sandbox(receivers.got[URL]) == by_sandbox(stored(sim))


def test_a_receiver_that_hangs_delays_no_operation_and_no_other_webhook(sim, api, receivers):
    def cycles_s():
        started = sim.clock.now
        for _ in range(10):
            sim.do(Kill(sim.do(Create(boot=True))))
        return sim.clock.now - started

    undisturbed_s = cycles_s()
    receivers.hanging.add(OTHER_URL)
    api.call("POST", "/events/webhooks", registration(OTHER_URL))
    assert cycles_s() < 1.1 * undisturbed_s < TIMEOUT_S
    sim.wait(0.1)
    assert (len(receivers.got[URL]), receivers.got[OTHER_URL]) == (40, [])


def test_events_take_no_transaction_of_their_own(monkeypatch):
    def transactions_of_a_cycle(*plugins):
        with simulation(*plugins) as sim, monkeypatch.context() as patch:
            sim.do(Kill(sim.do(Create())))
            sim.settle()
            calls, run = [], Database.run
            patch.setattr(Database, "run", lambda *arguments, **options: calls.append(1) or run(*arguments, **options))
            sim.do(Kill(sim.do(Create())))
            sim.settle()
            return len(calls)

    assert transactions_of_a_cycle(hooks) == transactions_of_a_cycle()


class Refusing(Outbox):
    name = "refusing"

    def __init__(self):
        self.seen = []

    @hookimpl
    def agentenv_outbox(self):
        return [self]

    def write(self, event):
        self.seen.append((event.kind, event.sandbox.state))
        return lambda db: db.execute("SELECT * FROM absent" if event.kind == "paused" else "SELECT 1")


def test_hook_outbox_undoes_the_change_if_its_write_fails():
    with simulation(hooks, refusing := Refusing()) as sim:
        sandbox_id = sim.do(Create(boot=True))
        assert Api(sim).call("POST", f"/sandboxes/{sandbox_id}/pause").status == 500
        assert (sim.states(), kinds(stored(sim))) == ({sandbox_id: "running"}, ["created"])
        sim.do(Kill(sandbox_id))
        assert refusing.seen == [("created", "running"), ("paused", "paused"), ("killed", "gone")]
