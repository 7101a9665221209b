"""Lifecycle events and webhooks, with real VMs and a receiver on the host's own loopback."""

import json
import random
import socket
import threading
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.hosts.local import inside
from tests.hosts.webhooks import SECRET, Inbox, kind_of, registration

pytestmark = pytest.mark.portable

ADDRESS = "127.0.0.1", 7999
URL = "http://{}:{}/hook".format(*ADDRESS)
ALLOWED = {"allowed_ranges": ["127.0.0.1/32"]}


def receiving(host, inbox):
    return inbox.serving(inside(host.namespace, lambda: socket.create_server(ADDRESS)))


def status_of_the_webhook(host):
    (listed,) = json.loads(host.agentenv("webhook", "ls", "--json"))
    return listed["pending"], listed["lastFailure"]


def test_events_outlast_the_agent_and_reach_a_receiver_that_was_down(host, tmp_path):
    (secret := tmp_path / "secret").write_text(SECRET + "\n")
    add = "webhook", "add", "tests", URL, "--secret-file", str(secret)
    assert "events.allowed_ranges" in host.refusal(*add)
    with host.configured(events=ALLOWED):
        webhook_id, inbox = host.agentenv(*add).strip(), Inbox()
        sandbox = host.create(metadata={"run": "7"})
        sandbox.set_timeout(3000)
        sandbox.pause()
        sandbox.kill()
        assert status_of_the_webhook(host) == (4, "the connection failed: Connection refused")
        host.stop_agent(crash=True)
        with receiving(host, inbox):
            host.start_agent()
            host.wait(lambda: len(inbox.events) == 4)
        assert inbox.kinds(sandbox.sandbox_id) == ["created", "updated", "paused", "killed"]

        listed = json.loads(host.agentenv("history", sandbox.sandbox_id, "--json"))
        assert [each["id"] for each in listed] == list(inbox.events)
        assert host.agentenv("history", "--event", "killed", "--limit", "1").split()[-2:] == ["killed", "request"]
        host.agentenv("webhook", "update", webhook_id, "--disable")
        assert host.agentenv("webhook", "ls").split()[-3:] == ["all", "0", "disabled"]
        host.agentenv("webhook", "rm", webhook_id)
        assert "not found" in host.refusal("webhook", "rm", webhook_id)
    assert SECRET not in host.whole_log()


@pytest.mark.full
def test_no_event_is_lost_over_200_operations_with_the_receiver_down_and_the_agent_killed(host):
    chance, inbox, answered = random.Random(0), Inbox(), Counter()

    def choose():
        if len(states := host.states()) < 2:
            return None, "created", ("POST", "/sandboxes", {"templateID": "base", "timeout": 3600})
        path = f"/sandboxes/{(sandbox_id := chance.choice(list(states)))}"
        requests = {"killed": ("DELETE", path), "checkpointed": ("POST", f"{path}/snapshots", {})}
        if states[sandbox_id] == "paused":
            requests["resumed"] = "POST", f"{path}/resume", {"timeout": 3600}
        else:
            requests |= {"paused": ("POST", f"{path}/pause"), "updated": ("POST", f"{path}/timeout", {"timeout": 3600})}
        return sandbox_id, *chance.choice(list(requests.items()))

    def send(sandbox_id, kind, request):
        reply = host.api(*request).raise_for_status()
        answered[sandbox_id or reply.json()["sandboxID"], kind] += 1

    def send_unless_cut_short(*operation):
        with suppress(httpx.HTTPError):
            send(*operation)

    with host.configured(events=ALLOWED), ExitStack() as receiver:
        host.api("POST", "/events/webhooks", registration(URL)).raise_for_status()
        for number in range(200):
            if number in (0, 130):
                receiver.enter_context(receiving(host, inbox))
            if number == 50:
                receiver.close()
            if number % 20 == 10:
                (client := threading.Thread(target=send_unless_cut_short, args=choose())).start()
                client.join(chance.uniform(0, 0.2) * host.scale)
                host.restart_agent(crash=True)
                client.join()
            else:
                send(*choose())
        snapshots = {each["snapshotID"] for each in host.api("GET", "/snapshots?limit=1000").json()}
        states = host.states()
        host.wait(lambda: status_of_the_webhook(host) == (0, None), 90)

    events = sorted(inbox.events.values(), key=lambda event: event["timestamp"])
    assert Counter((event["sandbox_id"], kind_of(event)) for event in events) >= answered
    assert {event["event_data"].get("snapshot_id") for event in events} - {None} == snapshots
    told = {}
    steps = {(None, "created"): "running", ("running", "paused"): "paused", ("paused", "resumed"): "running"}
    for sandbox_id, kind in ((event["sandbox_id"], kind_of(event)) for event in events):
        if kind == "killed":
            del told[sandbox_id]
        elif kind not in ("updated", "checkpointed"):
            told[sandbox_id] = steps[told.get(sandbox_id), kind]
    assert told == states
