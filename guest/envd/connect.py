"""The Connect protocol, version 1, as JSON over HTTP/1.1: turns methods into request handlers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from .accounts import basic_auth_user
from .control import Sandbox
from .errors import Code, InvalidRequest, RequestError, for_client
from .framing import END_OF_STREAM, json_frame, only_message, take_message
from .http_server import MAX_MESSAGE_BYTES, Exchange
from .messages import Message

UNARY_TYPE = "application/json"
STREAM_TYPE = "application/connect+json"

Handler = Callable[[Exchange, Sandbox], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Call:
    request: Message
    sandbox: Sandbox
    user: str
    timeout_s: float | None


class Stream:
    """The reply to a server-streaming call. The first frame carries the HTTP head with it."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._keepalive: asyncio.TimerHandle | None = None

    async def send(self, frame: bytes) -> None:
        self._write(frame)
        await self._exchange.connection.drain()

    def keep_alive_with(self, frame: bytes, interval_s: int) -> None:
        def ping() -> None:
            if not self._exchange.connection.transport.get_write_buffer_size():
                self._write(frame)
            self.keep_alive_with(frame, interval_s)

        self._keepalive = asyncio.get_running_loop().call_later(interval_s, ping)

    def stop_keepalive(self) -> None:
        if self._keepalive is not None:
            self._keepalive.cancel()

    def _write(self, frame: bytes) -> None:
        if self._exchange.replying:
            self._exchange.write(frame)
        else:
            self._exchange.start_stream(STREAM_TYPE, frame)


def unary(method: Callable[[Call], Awaitable[object]]) -> Handler:
    """`method` returns a value to encode, or bytes that are JSON already."""

    async def handle(exchange: Exchange, sandbox: Sandbox) -> None:
        try:
            body = await _read(exchange, UNARY_TYPE)
            reply = await method(_call(exchange, sandbox, body))
            if isinstance(reply, bytes):
                exchange.reply(200, UNARY_TYPE, reply)
            else:
                exchange.reply_json(200, reply)
        except Exception as error:
            fail(exchange, for_client(error))

    return handle


def server_stream(method: Callable[[Call, Stream], Awaitable[None]], keepalive: bytes) -> Handler:
    """`keepalive` is the frame to send as often as the client's Keepalive-Ping-Interval asks."""

    async def handle(exchange: Exchange, sandbox: Sandbox) -> None:
        stream = Stream(exchange)
        try:
            call = _call(exchange, sandbox, only_message(await _read(exchange, STREAM_TYPE)))
            if interval_s := exchange.head.number("keepalive-ping-interval"):
                stream.keep_alive_with(keepalive, interval_s)
            await method(call, stream)
            _end_stream(exchange, {})
        except Exception as error:
            fail(exchange, for_client(error))
        finally:
            stream.stop_keepalive()

    return handle


def client_stream(method: Callable[[AsyncIterator[Message]], Awaitable[object]]) -> Handler:
    async def handle(exchange: Exchange, sandbox: Sandbox) -> None:
        try:
            _require_type(exchange, STREAM_TYPE)
            async with asyncio.timeout(_timeout_s(exchange)):
                reply = await method(_messages(exchange))
            exchange.reply(200, STREAM_TYPE, json_frame(reply) + json_frame({}, END_OF_STREAM))
        except TimeoutError:
            fail(exchange, RequestError(Code.DEADLINE_EXCEEDED, "the stream timed out"))
        except Exception as error:
            fail(exchange, for_client(error))

    return handle


def fail(exchange: Exchange, error: RequestError) -> None:
    """Report an error in the form that the caller expects: a stream's last frame, or a status."""
    if exchange.head.media_type == STREAM_TYPE:
        _end_stream(exchange, {"error": describe(error)})
    else:
        exchange.reply_json(error.code.status, describe(error))


def describe(error: RequestError) -> dict[str, str]:
    return {"code": error.code.connect_name, "message": error.message}


def _end_stream(exchange: Exchange, trailer: object) -> None:
    frame = json_frame(trailer, END_OF_STREAM)
    if exchange.replying:
        exchange.end_stream(frame)
    else:
        exchange.reply(200, STREAM_TYPE, frame)


def _require_type(exchange: Exchange, media_type: str) -> None:
    if exchange.head.media_type != media_type:
        raise InvalidRequest(f"{exchange.head.path} takes Content-Type: {media_type}")


async def _read(exchange: Exchange, media_type: str) -> bytearray:
    _require_type(exchange, media_type)
    return await exchange.read_all()


async def _messages(exchange: Exchange) -> AsyncIterator[Message]:
    buffer = bytearray()
    while data := await exchange.read():
        buffer += data
        while (payload := take_message(buffer, MAX_MESSAGE_BYTES)) is not None:
            yield Message.parse(payload)
    if buffer:
        raise InvalidRequest("the request ends inside a Connect message")


def _timeout_s(exchange: Exchange) -> float | None:
    timeout_ms = exchange.head.number("connect-timeout-ms")
    return timeout_ms / 1000 if timeout_ms else None


def _call(exchange: Exchange, sandbox: Sandbox, body: bytes | bytearray) -> Call:
    return Call(
        Message.parse(body),
        sandbox,
        user=basic_auth_user(exchange.head.headers.get("authorization", "")) or sandbox.default_user,
        timeout_s=_timeout_s(exchange),
    )
