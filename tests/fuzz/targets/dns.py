"""A guest's query, and the reply of the name server that it is passed to. The guest gets a valid answer that fits.

An input is the query, SEPARATOR, and the name server's answers from the counts in its header on.
"""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import dns.asyncquery
import dns.edns
import dns.exception
import dns.flags
import dns.message
import dns.rrset

from agentenv_host.plugin.network import EgressPolicy
from agentenv_plugins.netns import dns_server
from agentenv_plugins.netns.gateway import Gateway, State
from agentenv_plugins.netns.policy import Policy
from agentenv_plugins.netns.protocol import Assignment
from tests.fuzz.streams import run

COVERED = (*(f"agentenv_plugins.netns.{name}" for name in ("dns_", "upstream", "policy")), "dns.message", "dns.wire")
MAX_BYTES = 1024
SEPARATOR = b"<>"
WORDS = [b"\xc0\x0c", b"\1*", b"\4test\0", b"\7allowed", b"\0\0\x29", b"\0\xfa\0\xff", b"\0\5\0\1", b"\0\1\0\1"]

EGRESS = EgressPolicy(allow=("*.allowed.test", "203.0.113.0/24"), deny=("denied.test",))
ASSIGNMENT = Assignment.model_construct(egress=EGRESS, dns_servers=("127.0.0.1",), dns_timeout_s=1)
POLICY = Policy.of(EGRESS)


class _Gateway(Gateway):
    """Without a namespace or a firewall."""

    def __init__(self):
        self._state, self._policy = State.model_construct(assignment=ASSIGNMENT), POLICY
        self._changing, self._closed = asyncio.Lock(), False
        self._recorder = SimpleNamespace(note_refused=str.encode)

    async def _commit(self, state, commands):
        assert state.with_assignment(ASSIGNMENT).learned == state.learned, "a name would be forgotten"


def seeds():
    options = [dns.edns.ECSOption("203.0.113.0", 24), dns.edns.GenericOption(dns.edns.OptionType.PADDING, b"\0")]
    for name, kind, edns, records in (
        ("a.allowed.test.", "A", {}, [("CNAME", "b.test."), ("A", "203.0.113.1", "203.0.113.2")]),
        ("a.allowed.test.", "A", {"use_edns": 0, "options": options}, [("A", *(f"203.0.113.{n}" for n in range(40)))]),
        ("b.test.", "TXT", {"use_edns": 0, "payload": 4096}, [("TXT", "text"), ("SOA", "a. b. 1 2 3 4 5")]),
        ("b.test.", "HTTPS", {}, [("HTTPS", "1 . alpn=h2"), ("MX", "1 b.test."), ("SRV", "1 2 3 b.test.")]),
        ("denied.test.", "A", {}, []),
        ("b.test.", "AAAA", {}, []),
    ):
        query = dns.message.make_query(name, kind, id=1, **edns)
        reply = dns.message.make_response(dns.message.make_query(name, kind, id=1))
        for record_kind, *values in records:
            owner = "b.test." if reply.answer else name
            reply.answer.append(dns.rrset.from_text(owner, 60, "IN", record_kind, *values))
        wire, question_end = reply.to_wire(want_shuffle=False), 12 + len(query.question[0].name.to_wire()) + 4
        yield query.to_wire() + SEPARATOR + wire[2:12] + wire[question_end:]


def check(data):
    wire, _, answers = data.partition(SEPARATOR)

    async def name_server(query, *_, **options):
        assert POLICY.resolves(query.question[0].name)
        question = query.question[0].name.to_wire() + query.question[0].rdtype.to_bytes(2) + b"\0\1"
        with suppress(Exception):  # as dnspython does, which then waits for a better reply
            reply = dns.message.from_wire(query.id.to_bytes(2) + answers[:10] + question + answers[10:])
            if query.is_response(reply):
                return reply, False
        raise dns.exception.Timeout

    dns.asyncquery.udp_with_fallback = name_server
    query = _standard_query(wire)
    for is_datagram in (True, False):
        sent = run(dns_server.reply_to(wire, _Gateway()._answer, is_datagram=is_datagram))
        assert (sent is None) == (query is None)
        if query:
            assert query.is_response(reply := dns.message.from_wire(sent))
            assert not is_datagram or len(sent) <= min(max(query.payload, 512), dns_server.MAX_DATAGRAM_BYTES)
            assert is_datagram or not reply.flags & dns.flags.TC


def _standard_query(wire):
    with suppress(dns.exception.DNSException):
        if (query := dns.message.from_wire(wire)).flags < 0x800 and len(query.question) == 1:
            return query
    return None
