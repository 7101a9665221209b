"""A client of the keeper's WebSocket."""

from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.keeper import guest_request

CLOSED_WITHIN_S = 2 * TIMEOUT_SCALE


@contextmanager
def websocket(host, sandbox_id, port=8000):
    headers = guest_request(host, sandbox_id, port)["headers"]
    url = f"{host.url.replace('http', 'ws')}/websocket"
    options = {"max_size": None, "proxy": None, "ping_interval": None, "open_timeout": None}
    with connect(url, additional_headers=headers, **options) as connection:
        assert connection.recv() == "hi"
        yield connection


def close_code(connection):
    """None if the connection ended without a closing frame."""
    with pytest.raises(ConnectionClosed) as closed:
        connection.recv(CLOSED_WITHIN_S)
    return closed.value.rcvd and closed.value.rcvd.code
