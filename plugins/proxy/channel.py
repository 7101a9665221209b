"""A unix stream between the agent and a worker. It carries records, each with at most one socket."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable

from agentenv_plugins.proxy import protocol

_PREFIX = struct.Struct("=I?")
"""A record's length, and whether a socket comes with it."""
_DESCRIPTOR = struct.Struct("i")
_READ_BYTES = 64 << 10

Receiver = Callable[[protocol.Record, socket.socket | None], None]
"""Owns the socket. That is None if none was sent, or if this process has no descriptor left for it."""


class Channel:
    def __init__(self, stream: socket.socket, receive: Receiver) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._stream = stream
        self._receive = receive
        self._unparsed = bytearray()
        self._arrived = deque[socket.socket | None]()
        self._unsent = deque[tuple[memoryview, socket.socket | None]]()
        self._all_sent = asyncio.Event()
        self._all_sent.set()
        stream.setblocking(False)
        self._loop.add_reader(stream.fileno(), self._read)

    def send(self, record: protocol.Record, passed: socket.socket | None = None) -> None:
        """Closes `passed` here once it is sent. What is sent to a process that has gone is dropped."""
        body = protocol.encode(record)
        self._unsent.append((memoryview(_PREFIX.pack(len(body), passed is not None) + body), passed))
        if self._all_sent.is_set():
            self._write()

    async def flush(self) -> None:
        await self._all_sent.wait()

    def close(self) -> None:
        if not self.closed.done():
            self._loop.remove_reader(self._stream.fileno())
            self._drop_unsent()
            self._stream.close()
            for unclaimed in filter(None, self._arrived):
                unclaimed.close()
            self.closed.set_result(None)

    def _read(self) -> None:
        """Delivers all that has arrived, so that it takes effect before any request that a client sent later."""
        while not self.closed.done():
            try:
                data, attached, flags, _ = self._stream.recvmsg(
                    _READ_BYTES, socket.CMSG_LEN(_DESCRIPTOR.size), socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                self.close()
                return
            if attached:  # the kernel ends a read at each message that has a descriptor
                self._arrived.append(socket.socket(fileno=_DESCRIPTOR.unpack(attached[0][2])[0]))
            elif flags & socket.MSG_CTRUNC:
                self._arrived.append(None)
            self._unparsed += data
            self._deliver()

    def _deliver(self) -> None:
        unparsed = self._unparsed
        while len(unparsed) >= _PREFIX.size and not self.closed.done():
            length, has_a_socket = _PREFIX.unpack_from(unparsed)
            if len(unparsed) < (end := _PREFIX.size + length):
                return
            body = unparsed[_PREFIX.size : end]
            del unparsed[:end]
            self._receive(protocol.decode(body), self._arrived.popleft() if has_a_socket else None)

    def _write(self) -> None:
        while self._unsent:
            data, passed = self._unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(passed.fileno()))] if passed else []
            try:
                count = self._stream.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                if self._all_sent.is_set():
                    self._all_sent.clear()
                    self._loop.add_writer(self._stream.fileno(), self._write)
                return
            except OSError:  # the reader closes the channel, once it has delivered what the other side sent last
                if not self.closed.done():
                    self._stream.shutdown(socket.SHUT_RDWR)
                break
            if passed:
                passed.close()
            if count < len(data):
                self._unsent[0] = data[count:], None
            else:
                self._unsent.popleft()
        self._drop_unsent()

    def _drop_unsent(self) -> None:
        while self._unsent:
            if passed := self._unsent.popleft()[1]:
                passed.close()
        if not self._all_sent.is_set():
            self._loop.remove_writer(self._stream.fileno())
            self._all_sent.set()
