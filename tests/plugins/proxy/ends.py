"""Bare connections, and the requests that tests write on them."""

import asyncio
from contextlib import suppress

from tests.hosts.host import TIMEOUT_SCALE

SANDBOX = "a" * 20
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"


def request(lines=b"", method=b"GET", port=8000, path=b"/", version=b"1.1"):
    return b"%b %b HTTP/%b\r\nHost: %d-%b.test\r\n%b\r\n" % (method, path, version, port, SANDBOX.encode(), lines)


def in_time(work):
    return asyncio.wait_for(work, 10 * TIMEOUT_SCALE)


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.002)

    await in_time(poll())


class End:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    def read(self, count):
        return in_time(self.reader.readexactly(count))

    def until(self, mark=b"\r\n\r\n"):
        return in_time(self.reader.readuntil(mark))

    async def expect(self, data):
        assert await self.read(len(data)) == data

    async def rest(self):
        """Up to a close or a reset."""
        data = b""
        with suppress(ConnectionError):
            while more := await in_time(self.reader.read(1 << 20)):
                data += more
        return data

    async def flood(self, piece, most=256 << 20):
        """Writes until nothing more is taken, and returns how much was."""
        sent = 0
        with suppress(TimeoutError, ConnectionError):
            while sent < most and not self.writer.is_closing():
                self.send(piece)
                sent += len(piece)
                await asyncio.wait_for(self.writer.drain(), 0.2)
                await asyncio.sleep(0)
        return sent


async def opened(rig, sent=None):
    """Both ends of a request whose head has reached the guest."""
    client = await rig.connect()
    client.send(sent or request())
    guest = await rig.accept()
    await guest.until()
    return client, guest
