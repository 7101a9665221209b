"""Parses a guest's HTTP requests with llhttp, within limits, and writes their heads and framing anew. No I/O."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from agentenv_plugins.gateway.headers import Header, encode, values_of

MAX_HEAD_BYTES = 1 << 16
MAX_HEADERS = 128
MAX_WAITING_REQUESTS = 32


class RefusalError(Exception):
    """The gateway answers the request itself. The reason quotes neither the guest nor a secret."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(slots=True)
class Request:
    method: bytes = b""
    target: bytes = b""
    version: bytes = b""
    headers: list[Header] = field(default_factory=list)
    host: bytes | None = None
    length: int | None = None
    chunked: bool = False
    keep_alive: bool = False
    websocket: bool = False
    unread: bytearray = field(default_factory=bytearray)
    """Of its body, decoded. After a WebSocket's handshake, all that has followed."""
    is_complete: bool = False

    def framing(self) -> list[Header]:
        if self.chunked:
            return [(b"Transfer-Encoding", b"chunked")]
        return [] if self.length is None else [(b"Content-Length", b"%d" % self.length)]

    def head(self, headers: Iterable[Header], *, keep_alive: bool) -> bytes:
        if self.websocket:
            connection = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        else:
            connection = [] if keep_alive and self.keep_alive else [(b"Connection", b"close")]
        first_line = b"%b %b HTTP/%b" % (self.method, self.target, self.version)
        return encode(first_line, [*headers, *self.framing(), *connection])

    def take_body(self) -> bytes:
        """What has arrived of it, framed. Not to be called again once it `is_complete`."""
        if self.websocket:
            return b""
        piece, self.unread = bytes(self.unread), bytearray()
        if not self.chunked:
            return piece
        return (piece and b"%x\r\n%b\r\n" % (len(piece), piece)) + (b"0\r\n\r\n" if self.is_complete else b"")


class RequestParser:
    def __init__(self) -> None:
        self.requests = deque[Request]()
        self.failure: RefusalError | None = None
        """Of the request that follows those, or of the last one's body. Feed it no more."""
        self._llhttp = HttpRequestParser(self)
        self._in_head: Request | None = None
        self._in_body: Request | None = None
        self._head_bytes = 0
        self._held_bytes = 0
        """Fed in reads that gave no head and no body. llhttp holds a header or a trailer until it ends."""

    def feed(self, data: bytes) -> None:
        try:
            self._held_bytes += len(data)
            self._parse(data)
            if self._held_bytes > MAX_HEAD_BYTES:
                raise RefusalError(431, "the request's headers are too long")
        except RefusalError as refusal:
            self.failure = refusal
        except HttpParserError as error:
            cause = error.__context__
            self.failure = cause if isinstance(cause, RefusalError) else RefusalError(400, "the request is not HTTP/1")

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                self._llhttp.feed_data(data)
                return
            except HttpParserUpgrade as stop:
                data = data[stop.args[0] :]
            request = self._in_body
            assert request
            if request.websocket:
                request.unread += data
                request.is_complete = True
                return
            # Any other offer, such as h2c, is ignored. llhttp has stopped short of the body, so another one reads that.
            self._llhttp = HttpRequestParser(self)
            self._llhttp.feed_data(encode(b"POST / HTTP/1.1", request.framing()))

    # Called by llhttp.

    def on_message_begin(self) -> None:
        if not self._in_body:
            self._in_head, self._head_bytes = Request(), 0

    def on_url(self, piece: bytes) -> None:
        if self._in_head:
            self._in_head.target += piece
            self._head_bytes += len(piece)

    def on_header(self, name: bytes, value: bytes) -> None:
        if request := self._in_head:  # or else it is a trailer, which is dropped
            request.headers.append((name, value.strip(b" \t")))
            self._head_bytes += len(name) + len(value)
            if len(request.headers) > MAX_HEADERS or self._head_bytes > MAX_HEAD_BYTES:
                raise RefusalError(431, "the request's headers are too many or too long")

    def on_headers_complete(self) -> None:
        if request := self._in_head:
            self._finish_head(request)
            if len(self.requests) == MAX_WAITING_REQUESTS:
                raise RefusalError(429, "too many requests are sent ahead")
            self.requests.append(request)
            self._in_head, self._in_body, self._held_bytes = None, request, 0

    def on_body(self, piece: bytes) -> None:
        assert self._in_body
        self._in_body.unread += piece
        self._held_bytes = 0

    def on_message_complete(self) -> None:
        assert self._in_body
        if not self._llhttp.should_upgrade():
            self._in_body.is_complete, self._in_body = True, None

    def _finish_head(self, request: Request) -> None:
        request.method, request.version = self._llhttp.get_method(), self._llhttp.get_http_version().encode()
        hosts, encodings, lengths, offers = (
            values_of(request.headers, name) for name in (b"host", b"transfer-encoding", b"content-length", b"upgrade")
        )
        if request.method in (b"CONNECT", b"TRACE"):  # TRACE would send back the headers that the host adds
            raise RefusalError(405, "CONNECT and TRACE are not passed on")
        if request.version not in (b"1.0", b"1.1") or not request.target.startswith(b"/") or len(hosts) > 1:
            raise RefusalError(400, "a request needs HTTP/1, a path and not a URL, and no more than one Host")
        if encodings and (request.version != b"1.1" or [each.lower() for each in encodings] != [b"chunked"]):
            raise RefusalError(400, "the only transfer encoding is HTTP/1.1's chunked")
        request.host, request.chunked = hosts[0] if hosts else None, bool(encodings)
        request.length = int(lengths[0]) if lengths else None
        offered = self._llhttp.should_upgrade() and [each.lower() for each in offers] == [b"websocket"]
        request.websocket = offered and request.method == b"GET" and not (request.chunked or request.length)
        request.keep_alive = request.version == b"1.1" and self._llhttp.should_keep_alive() and not request.websocket
