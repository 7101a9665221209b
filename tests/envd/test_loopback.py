import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from envd.http_server import RESET_ON_CLOSE
from envd.loopback import MAX_RELAYS


def ask(envd, port):
    return envd.http.post("/loopback", json={"port": port}, headers={"X-Agentenv-Control": "1"})


def expose(envd, server):
    return "127.0.0.1", ask(envd, server.getsockname()[1]).json()["port"]


def listen(address="127.0.0.1"):
    server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    server.settimeout(20)
    return server


def read_to_end(end):
    with end.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize("address", ["127.0.0.1", "127.8.9.10", "::1"])
def test_a_relay_carries_both_directions_and_a_half_close(envd, address):
    def reverse():
        with server.accept()[0] as peer:
            peer.sendall(read_to_end(peer)[::-1])

    data = os.urandom(3 << 20)
    with listen(address) as server, ThreadPoolExecutor() as pool:
        relay = expose(envd, server)
        assert expose(envd, server) == relay
        pool.submit(reverse)
        with socket.create_connection(relay, timeout=20) as client:
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
            assert read_to_end(client) == data[::-1]


def test_a_server_that_does_not_read_holds_the_client_back(envd):
    with (
        listen() as server,
        socket.create_connection(expose(envd, server), timeout=0.5) as client,
        pytest.raises(TimeoutError),
    ):
        client.sendall(bytes(64 << 20))


@pytest.mark.parametrize("cause", ["server", "init"])
def test_a_broken_connection_is_reset_not_ended(fresh_envd, cause):
    with listen() as server, socket.create_connection(expose(fresh_envd, server), timeout=20) as client:
        with server.accept()[0] as peer:
            if cause == "init":
                fresh_envd.init()
            else:
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        with pytest.raises(ConnectionResetError):
            client.recv(1)


def test_only_the_host_may_use_a_relay(envd):
    with listen() as server, socket.socket() as neighbour:
        neighbour.bind(("127.0.0.2", 0))
        neighbour.settimeout(20)
        with pytest.raises(ConnectionResetError):  # noqa: PT012 - the reset may overtake the end of connect
            neighbour.connect(expose(envd, server))
            neighbour.recv(1)


def test_a_relay_goes_with_its_server_and_leaves_the_port_free(envd):
    with listen() as server:
        port, (_, relay_port) = server.getsockname()[1], expose(envd, server)
    assert ask(envd, port).status_code == 404
    assert ask(envd, 65536).status_code == 400
    for free in (port, relay_port):
        with socket.socket() as user:
            user.bind(("", free))


def test_the_least_recently_used_relay_makes_room(fresh_envd):
    with ExitStack() as servers:
        first, *others = (servers.enter_context(listen()) for _ in range(MAX_RELAYS + 1))
        kept = expose(fresh_envd, first)
        relays = [expose(fresh_envd, server) for server in others[:-1]]
        assert expose(fresh_envd, first) == kept
        expose(fresh_envd, others[-1])
        assert expose(fresh_envd, first) == kept
        with socket.socket() as user:
            user.bind(relays[0])
