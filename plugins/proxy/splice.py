"""Moves a long body from one socket to another inside the kernel, through a pipe."""

import asyncio
import fcntl
import os
from contextlib import ExitStack, suppress

from agentenv_plugins.proxy.connection import Client, Upstream
from agentenv_plugins.proxy.message import Message, StreamError
from agentenv_plugins.proxy.readiness import readable, writable

MIN_BYTES = 1 << 20
"""A shorter body is not worth a pipe."""
PIPE_BYTES = 1 << 20


async def copy_reply(upstream: Upstream, reply: Message, client: Client, head: bytes) -> None:
    """Like `upstream.copy`, for a reply with a length between two plain sockets."""
    with ExitStack() as files:
        client.write(head, *upstream.take(reply))
        if not (reply.is_complete or upstream.transport.is_closing() or client.transport.is_closing()):
            try:
                # The event loop will not watch a descriptor that a transport owns, so these are duplicates.
                source, sink = (files.enter_context(end.duplicate()).fileno() for end in (upstream, client))
                for descriptor in (pipe := os.pipe()):
                    files.callback(os.close, descriptor)
                fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            except OSError:  # out of descriptors, which a copy does not need
                files.close()
            else:
                with upstream.bypassed() as count:
                    await client.flush()
                    await _move(source, pipe, sink, count)
                return
    await upstream.copy(reply, client)


async def _move(source: int, pipe: tuple[int, int], sink: int, count: int) -> None:
    try:
        while count:
            held = await _fill(source, pipe[1], min(count, PIPE_BYTES))
            count -= held
            while held:
                try:
                    held -= os.splice(pipe[0], sink, held, flags=os.SPLICE_F_NONBLOCK)
                except BlockingIOError:
                    await writable(sink)
            await asyncio.sleep(0)  # the other connections' turn
    except OSError as error:
        raise StreamError(f"the connection failed: {error.strerror}") from None


async def _fill(source: int, empty_pipe: int, most: int) -> int:
    has_waited = False
    while True:
        with suppress(BlockingIOError):
            try:
                count = os.splice(source, empty_pipe, most, flags=os.SPLICE_F_NONBLOCK)
            except BlockingIOError:
                if not has_waited:
                    raise
                # A splice never gets past TCP's urgent mark, though the socket stays readable. A read does.
                count = os.write(empty_pipe, os.read(source, 1))
            if not count:
                raise StreamError("the connection closed")
            return count
        await readable(source)
        has_waited = True
