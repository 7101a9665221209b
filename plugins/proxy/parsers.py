"""Incremental HTTP parsers: llhttp, plus size limits. No I/O."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from agentenv_host.plugin.envd import MAX_HEADER_BYTES
from agentenv_host.plugin.proxy import MAX_HEADERS
from agentenv_plugins.proxy import heads
from agentenv_plugins.proxy.message import Message, StreamError

MAX_HEAD_BYTES = (1 + MAX_HEADERS) * MAX_HEADER_BYTES
MAX_WAITING_MESSAGES = 256


class Parser(ABC):
    def __init__(self) -> None:
        self.messages = deque[Message]()
        self._llhttp = self._new_llhttp()
        self._in_head: Message | None = None
        self._in_body: Message | None = None
        self.body_bytes_left = 0
        """Of the body that is arriving, if it has a length."""
        self._buffered_bytes = 0
        """Bytes fed since the last head or body piece came out. llhttp buffers a header or trailer until it ends."""

    @abstractmethod
    def _new_llhttp(self) -> Any: ...

    @abstractmethod
    def _finish_head(self, message: Message) -> None: ...

    def feed(self, data: bytes) -> None:
        """After a StreamError, feed it no more."""
        try:
            self._parse(data)
        except HttpParserError as error:
            raise error.__context__ if isinstance(error.__context__, StreamError) else StreamError(str(error)) from None
        if self._buffered_bytes > MAX_HEAD_BYTES:
            raise StreamError("the headers are too long")

    def close(self, *, in_order: bool) -> None:
        """An orderly close completes a body that has neither a length nor chunks."""
        if in_order and (message := self._in_body) and not message.declares_a_body:
            message.is_complete = True
        self._llhttp = None  # breaks a reference cycle

    def is_empty(self) -> bool:
        return not (self.messages or self._in_head or self._in_body)

    def skip_body(self) -> None:
        """The rest of the body that is arriving has been read past the parser."""
        assert self._in_body
        self._in_body.is_complete, self._in_body, self.body_bytes_left = True, None, 0
        self._llhttp = self._new_llhttp()

    def _parse(self, data: bytes) -> None:
        while not (self._in_body and self._in_body.upgrades):
            self._buffered_bytes += len(data)
            try:
                self._llhttp.feed_data(data)
                return
            except HttpParserUpgrade as stop:
                data = data[stop.args[0] :]
            if (message := self._in_body) and not message.upgrades:
                # An offer of another protocol, such as h2c, is ignored. llhttp has stopped before the request's body,
                # so a new one is given a head with the same framing and no offer.
                self._llhttp = self._new_llhttp()
                self._llhttp.feed_data(b"PUT / HTTP/1.1\r\n%b\r\n" % heads.framing_of(message))
        self.on_body(data)

    # Called by llhttp.

    def on_message_begin(self) -> None:
        if not self._in_body:
            self._in_head = Message()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not (message := self._in_head):  # a trailer, which is dropped
            return
        key, value, headers = name.lower(), value.rstrip(), message.headers
        if len(message.lines) == MAX_HEADERS or len(name) + len(value) > MAX_HEADER_BYTES:
            raise StreamError("there are too many headers, or one is too long")
        message.lines.append((key, b"%b: %b\r\n" % (name, value)))
        headers[key] = headers[key] + b", " + value if key in headers else value

    def on_headers_complete(self) -> None:
        if not (message := self._in_head):
            return
        if (encoding := message.headers.get(b"transfer-encoding")) is not None:
            if encoding.lower() != b"chunked":
                raise StreamError("the only transfer encoding is chunked")
            message.chunked = True
        elif (length := message.headers.get(b"content-length")) is not None:
            message.length = self.body_bytes_left = int(length)
        if self._llhttp.should_upgrade():
            message.upgrades = message.headers.get(b"upgrade", b"").lower() == b"websocket"
        self._finish_head(message)
        message.keep_alive = self._llhttp.should_keep_alive() and not message.upgrades
        if len(self.messages) == MAX_WAITING_MESSAGES:
            raise StreamError("too many messages are sent ahead")
        self.messages.append(message)
        self._in_head, self._in_body, self._buffered_bytes = None, message, 0

    def on_body(self, piece: bytes) -> None:
        assert self._in_body
        self._in_body.unread.append(piece)
        self.body_bytes_left -= len(piece)
        self._buffered_bytes = 0

    def on_message_complete(self) -> None:
        assert self._in_body
        if not self._llhttp.should_upgrade():
            self._in_body.is_complete, self._in_body = True, None


class RequestParser(Parser):
    """Also keeps the bytes of the requests that are not yet being served, for another process to parse anew."""

    def __init__(self) -> None:
        super().__init__()
        self._kept = deque[bytes]()
        self._kept_from = 0
        self._offset = 0
        """How many bytes came before the piece that is being parsed."""
        self._may_begin = True

    def unserved(self) -> bytes:
        return b"".join(self._kept)

    def forget_before(self, request: Message | None) -> None:
        """With None, forgets all up to the next request that has not been taken from `messages`."""
        request = request or (self.messages[0] if self.messages else self._in_head)
        offset = request.start if request else self._offset
        while self._kept_from < offset:
            self._kept_from += len(self._kept.popleft())

    def _parse(self, data: bytes) -> None:
        """llhttp does not say where a request begins. So it is fed pieces inside which none can end."""
        start = 0
        while start < len(data):
            piece = data[start : (start := self._possible_end(data, start))]
            self._kept.append(piece)
            self._may_begin = not (self._in_head or self._in_body)
            try:
                Parser._parse(self, piece)
            finally:
                self._offset += len(piece)

    def _possible_end(self, data: bytes, start: int) -> int:
        """A request ends with its body's length, or else with an empty line, which may have begun in the last read."""
        if (request := self._in_body) and not request.chunked:
            return len(data) if request.upgrades else start + max(self.body_bytes_left, 1)
        if not start and data.startswith((b"\n", b"\r\n")):
            return data.index(b"\n") + 1
        found = data.find(b"\n\r\n", max(start - 1, 0))
        return len(data) if found < 0 else found + 3

    def _new_llhttp(self) -> HttpRequestParser:
        return HttpRequestParser(self)

    def _finish_head(self, message: Message) -> None:
        message.method, message.is_http_1_1 = self._llhttp.get_method(), self._llhttp.get_http_version() == "1.1"
        if message.method == b"CONNECT":
            raise StreamError("CONNECT is not served")
        if b"," in message.headers.get(b"host", b""):
            raise StreamError("it names more than one host")
        if message.upgrades and message.declares_a_body:
            message.upgrades = False

    def on_message_begin(self) -> None:
        if not self._in_body:
            if not self._may_begin:  # its `start` would be wrong
                raise StreamError("a request does not end in an empty line")
            self._in_head, self._may_begin = Message(start=self._offset), False

    def on_url(self, piece: bytes) -> None:
        if message := self._in_head:
            message.path += piece
            if len(message.path) > MAX_HEADER_BYTES:
                raise StreamError("the URL is too long")


class ReplyParser(Parser):
    def _new_llhttp(self) -> HttpResponseParser:
        """Lenient, since servers in sandboxes are often improvised. That is safe because all framing is regenerated."""
        llhttp = HttpResponseParser(self)
        llhttp.set_dangerous_leniencies(lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True)
        return llhttp

    def _finish_head(self, message: Message) -> None:
        status = message.status = self._llhttp.get_status_code()
        if message.upgrades:  # whatever framing it claims, none follows
            message.length, message.chunked = None, False
        elif status < 100 or status == 101:
            raise StreamError("the status makes no sense")
        elif status < 200 and message.declares_a_body:  # nothing reads that body, so it would pile up
            raise StreamError("an interim reply has a body")
