"""Events and webhooks span the nodes."""

import socket

import pytest

from tests.cluster.clients import HERE, pause_and_store, resume_on
from tests.hosts.cluster import LOST_AFTER_S, powered_off
from tests.hosts.local import inside
from tests.hosts.webhooks import Inbox, kind_of, registration


@pytest.fixture
def inbox(nodes):
    """Of a webhook that was registered through the first node, and whose receiver is beside that node."""
    first, inbox = nodes[0], Inbox()
    listener = inside(first.namespace, lambda: socket.create_server((first.address, 0)))
    with inbox.serving(listener):
        first.api("POST", "/events/webhooks", registration("http://{}:{}/".format(*listener.getsockname())))
        yield inbox


def test_a_webhook_gets_the_events_of_all_nodes_and_any_node_lists_them(nodes, inbox):
    a, b, c = nodes
    sandbox = b.create(api_headers=HERE)
    pause_and_store(b, sandbox)
    resume_on(c, sandbox).raise_for_status()
    a.api("DELETE", f"/sandboxes/{sandbox.sandbox_id}").raise_for_status()
    a.wait(lambda: len(inbox.events) == 4)
    for node in nodes:
        listed = node.api("GET", f"/events/sandboxes/{sandbox.sandbox_id}?orderAsc=true").raise_for_status().json()
        assert [kind_of(event) for event in listed] == ["created", "paused", "resumed", "killed"]
        assert {event["id"] for event in listed} == inbox.events.keys()
        assert node.api("GET", "/events/sandboxes?limit=2&offset=1").json() == listed[2:0:-1]
    (webhook,) = c.api("GET", "/events/webhooks").json()
    c.api("DELETE", f"/events/webhooks/{webhook['id']}").raise_for_status()
    assert a.api("GET", "/events/backlog").json() == []


@pytest.mark.full
def test_a_dead_nodes_sandbox_is_reported_as_killed_under_one_id(cluster, nodes, inbox):
    a, b, _ = nodes
    sandbox_id = b.create(api_headers=HERE).sandbox_id
    a.wait(lambda: inbox.events)
    with powered_off(b):
        a.wait(lambda: "killed" in inbox.kinds(sandbox_id), 10 * LOST_AFTER_S)
    cluster.wait_until_whole()
    a.wait(lambda: a.api("GET", "/events/backlog").json()[0]["pending"] == 0)
    _, killed = inbox.events.values()
    assert (killed["event_data"]["kill_reason"], killed["event_data"]["host_fault"]) == ("node_lost", True)
