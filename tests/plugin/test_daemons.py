"""Calls to a provider's daemon keep their connections, but only to a daemon that offers that."""

import asyncio
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from agentenv_host.plugin.daemons import KEEPING_OPEN, Daemon
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.supervisor import Program
from tests.hosts.host import TIMEOUT_SCALE


@pytest.fixture
def daemon(tmp_path):
    return Daemon(SimpleNamespace(timeout_scale=TIMEOUT_SCALE), Program("echo", "echo server", []), tmp_path / "socket")


@asynccontextmanager
async def echoing(daemon, folder, ending):
    """Yields the server's end of each connection. It answers nothing to "wait"."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        with closing(writer):
            while line := await reader.readline():
                if line != b"wait\n":
                    writer.write(line.strip() + ending)

    async with await asyncio.start_unix_server(serve, folder / "socket"):
        with closing(daemon):
            yield connections


@pytest.mark.parametrize(("ending", "expected"), [(KEEPING_OPEN, 1), (b"\n", 3)], ids=["offered", "not offered"])
async def test_a_connection_is_used_again_if_the_daemon_offers_it(daemon, tmp_path, ending, expected):
    async with echoing(daemon, tmp_path, ending) as connections:
        assert [int(await daemon.call(b"%d\n" % number, 10)) for number in range(3)] == [0, 1, 2]
        assert len(connections) == expected


async def test_a_call_that_is_given_up_or_a_daemon_that_has_hung_up_spoils_no_later_call(daemon, tmp_path):
    async with echoing(daemon, tmp_path, KEEPING_OPEN) as connections:
        with pytest.raises(HostError, match="timed out"):
            await daemon.call(b"wait\n", 0.01)
        assert list(map(int, await asyncio.gather(daemon.call(b"1\n", 10), daemon.call(b"2\n", 10)))) == [1, 2]
        for connection in connections:
            connection.close()
        await asyncio.sleep(0.05 * TIMEOUT_SCALE)
        assert int(await daemon.call(b"3\n", 10)) == 3
