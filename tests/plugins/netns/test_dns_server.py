"""The resolver's front, on loopback, against clients that break the rules."""

import asyncio
import socket
from contextlib import closing

import dns.asyncquery
import dns.flags
import dns.message
import dns.rrset
import pytest

from agentenv_plugins.netns.dns_server import MAX_AT_ONCE, DnsServer
from tests.hosts.host import TIMEOUT_SCALE

QUERY = dns.message.make_query("a.test", "A")


@pytest.fixture
async def address():
    async def many_addresses(query):
        reply = dns.message.make_response(query)
        reply.answer = [dns.rrset.from_text("a.test.", 60, "IN", "A", *(f"203.0.113.{n}" for n in range(100)))]
        return reply

    with closing(DnsServer(("127.0.0.1", 0), many_addresses)) as server:
        server.start()
        yield server.address


async def test_a_long_answer_is_cut_short_over_udp_and_whole_over_tcp(address):
    where, port = address
    assert (await dns.asyncquery.udp(QUERY, where, 30, port)).flags & dns.flags.TC
    assert len((await dns.asyncquery.tcp(QUERY, where, 30, port)).answer[0]) == 100


async def test_what_is_not_one_query_gets_no_reply(address):
    loop, two_questions = asyncio.get_running_loop(), dns.message.make_query("a.test", "A", id=QUERY.id ^ 1)
    two_questions.question += dns.message.make_query("b.test", "A").question
    a_reply = dns.message.make_response(dns.message.make_query("a.test", "A", id=QUERY.id ^ 1))
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.setblocking(False)
        for wire in (b"", b"\xff" * 2000, two_questions.to_wire(), a_reply.to_wire(), QUERY.to_wire()):
            client.sendto(wire, address)
        assert dns.message.from_wire(await loop.sock_recv(client, 2000)).id == QUERY.id


async def test_connections_beyond_the_limit_and_oversized_queries_are_cut(address):
    connections = [await asyncio.open_connection(*address) for _ in range(MAX_AT_ONCE)]
    with pytest.raises(ConnectionResetError):
        await (await asyncio.open_connection(*address))[0].read()

    (reader, writer), (greedy_reader, greedy_writer) = connections[:2]
    greedy_writer.write(b"\xff\xff")
    with pytest.raises(ConnectionResetError):
        await asyncio.wait_for(greedy_reader.read(), 10 * TIMEOUT_SCALE)
    writer.write(QUERY.to_wire(prepend_length=True))
    assert await reader.readexactly(2)
    for _, writer in connections:
        writer.close()
