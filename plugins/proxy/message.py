"""A parsed HTTP request or reply."""

from dataclasses import dataclass, field


class StreamError(Exception):
    """The connection has closed, or the peer has sent invalid HTTP. The message never quotes the peer's bytes."""


@dataclass(slots=True)
class Message:
    """Available once its headers are parsed. Its body then accumulates in `unread`."""

    method: bytes = b""
    path: bytes = b""
    """With the query, exactly as they were encoded."""
    status: int = 0
    is_http_1_1: bool = True
    keep_alive: bool = False
    lines: list[tuple[bytes, bytes]] = field(default_factory=list)
    """Each header's name in lower case, and its whole line."""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    """By name in lower case. The values of a repeated one are joined."""
    length: int | None = None
    chunked: bool = False
    upgrades: bool = False
    """It upgrades to a WebSocket. Its body is then all that follows on the connection."""
    unread: list[bytes] = field(default_factory=list)
    is_complete: bool = False
    """All of its body has arrived."""
    start: int = 0
    """Of a request: how many bytes its connection brought before it."""

    @property
    def declares_a_body(self) -> bool:
        return self.chunked or bool(self.length)
