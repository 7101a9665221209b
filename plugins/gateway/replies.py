"""Finds where a server's reply ends. Its body is passed on as it came, so a stream costs little. No I/O."""

from http import HTTPStatus

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from agentenv_plugins.gateway.headers import Header, encode, values_of
from agentenv_plugins.gateway.requests import RefusalError, Request

_CLOSE = b"Connection", b"close"


class Reply:
    def __init__(self, head: bytes, request: Request) -> None:
        self._first_line = head.partition(b"\r\n")[0]
        self._headers: list[Header] = []
        self._in_head = True
        self.is_complete = self.server_stays = False
        self._llhttp = HttpResponseParser(self)
        try:
            self._llhttp.feed_data(head)
        except HttpParserUpgrade:
            pass
        except HttpParserError:
            raise RefusalError(502, "the server's reply is not HTTP/1") from None
        self.status: int = self._llhttp.get_status_code()
        self.is_complete |= request.method == b"HEAD" or self.status in (204, 304)
        is_chunked = b"".join(values_of(self._headers, b"transfer-encoding")).lower().endswith(b"chunked")
        self.is_framed = self.is_complete or is_chunked or bool(values_of(self._headers, b"content-length"))
        """Or else it ends with the connection."""
        self.can_be_followed = self.is_framed and self._first_line.startswith(b"HTTP/1.1")

    def head(self, *, keep_alive: bool) -> bytes:
        kept = [header for header in self._headers if header[0].lower() not in (b"connection", b"keep-alive")]
        return encode(self._first_line, kept if keep_alive else [*kept, _CLOSE])

    def feed(self, data: bytes) -> None:
        try:
            if not self.is_complete:
                self._llhttp.feed_data(data)
        except HttpParserError:
            if not self.is_complete:
                raise ConnectionError("the reply's framing is broken") from None

    # Called by llhttp.

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        self._in_head, self.server_stays = False, self._llhttp.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = True


def own_reply(refusal: RefusalError) -> bytes:
    body, status = f"agentenv gateway: {refusal}\n".encode(), HTTPStatus(refusal.status)
    headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % len(body)), _CLOSE]
    return encode(b"HTTP/1.1 %d %b" % (status, status.phrase.encode()), headers) + body
