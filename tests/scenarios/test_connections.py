"""The proxy's connections lead to the right VM, and captures do not break a guest's network."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scenarios.shell import run
from tests.scenarios.websocket import websocket

pytestmark = pytest.mark.full


def test_sandboxes_that_follow_each_other_in_one_slot_get_each_request_once(host, amount):
    def sign(sandbox):
        """A command is a POST on a connection that is kept, and one that was sent twice would sign twice."""
        signing = sandbox.commands.run("echo $E2B_SANDBOX_ID >>signed; cat signed", timeout=10 * host.scale)
        return signing.stdout.split()

    with host.pool_of(0):
        for _ in range(amount(None, 100, lab=(None, 5))):
            sandbox = host.create()
            assert sign(sandbox) == [sandbox.sandbox_id]
            sandbox.pause()
            host.empty_pool()
            sandbox.connect()
            assert sign(sandbox) == [sandbox.sandbox_id] * 2
            assert host.run("ls", host.runtime / "netns").split() == ["0"]
            assert sandbox.kill()
            host.empty_pool()  # it waits until the slot is cleared


def test_snapshots_under_traffic_leave_the_source_and_its_clones_reachable(host, sandbox, keeper, amount):
    done, echoes = threading.Event(), 0

    def echo(connection):
        connection.send(message := os.urandom(256 << 10))
        assert connection.recv(30 * host.scale) == message

    def keep_echoing(connection):
        nonlocal echoes
        while not done.is_set():
            echo(connection)
            echoes += 1

    keeper.grow(256)
    snapshots = []
    with websocket(host, sandbox.sandbox_id) as connection, ThreadPoolExecutor(1) as background:
        traffic = background.submit(keep_echoing, connection)
        try:
            for _ in range(amount(None, 50, lab=(None, 5))):
                host.wait(lambda seen=echoes: echoes > seen or traffic.done(), 30)
                snapshots.append(sandbox.create_snapshot().snapshot_id)
                assert keeper.ask("memory") == keeper.memory
        finally:
            done.set()
        traffic.result()

    for snapshot in snapshots:
        with host.create(snapshot) as clone, websocket(host, clone.sandbox_id) as connection:
            echo(connection)
    assert run(sandbox, "echo alive") == "alive\n"
