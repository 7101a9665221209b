"""A guest's bytes for a named service. Each connection to it gets one valid request, under the host's own headers."""

from contextlib import suppress
from pathlib import Path

import h11

from agentenv_plugins.gateway.protocol import Profile, Setup
from agentenv_plugins.gateway.requests import RequestParser
from agentenv_plugins.gateway.servers import Client, NamedService, Operator
from tests.fuzz import http_reference
from tests.fuzz.http_reference import first_request
from tests.fuzz.streams import however_split

COVERED = ("agentenv_plugins.gateway.",)
MAX_BYTES = 1024
WORDS = [*http_reference.WORDS, b"Agentenv-Sandbox-Id: x\r\n", b"agentenv_sandbox_id", b"Authorization: x\r\n"]
SETUP = Setup(
    services={"s": {"url": "http://127.0.0.1:1", "headers": {"Authorization": "key"}}},
    key=None,
    authorities=None,
    secrets=Path(),
    max_connections=1,
    timeout_scale=1,
)
SERVICE = NamedService(Client("own", Profile(), Operator(SETUP)), "s")
OWN = {b"host": b"127.0.0.1:1", b"agentenv-sandbox-id": b"own", b"agentenv-team": b"default", b"authorization": b"key"}


def seeds():
    plain = b"GET /a?b HTTP/1.1\r\nHost: h\r\nAgentenv-Sandbox-Id: x\r\n\r\n"
    sized = b"PUT / HTTP/1.1\r\nHost: h\r\nAuthorization: x\r\nContent-Length: 3\r\n\r\nabc"
    chunked = b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n3;a=b\r\nabc\r\n0\r\nA: b\r\n\r\n"
    for first in (plain, sized, chunked):
        yield first + plain
        for offer in (b"websocket", b"h2c"):
            yield first.replace(b"Host", b"Connection: Upgrade\r\nUpgrade: %b\r\nHost" % offer) + sized


def check(data):
    forwarded = however_split(_forwarded, data)
    for request in forwarded:
        assert not request.rest
        headers = [(name.replace(b"_", b"-"), value) for name, value in request.head.headers]
        assert [each for each in headers if each[0] in OWN or each[0].startswith(b"agentenv-")] == list(OWN.items())
    with suppress(h11.RemoteProtocolError):
        if forwarded and (meant := first_request(data)):
            assert (forwarded[0].head.method, forwarded[0].body) == (meant.head.method, meant.body)


def _forwarded(pieces):
    parser = RequestParser()
    for piece in pieces:
        if parser.failure or any(request.websocket for request in parser.requests):
            break
        parser.feed(piece)
    return [
        first_request(request.head(SERVICE.headers_for(request), keep_alive=False) + request.take_body())
        for request in parser.requests
        if request.is_complete
    ]
