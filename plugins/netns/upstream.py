"""Asks the host's name servers, from the host's namespace, where a stub on its loopback can be reached."""

from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address

import dns.asyncquery
import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype
import dns.resolver
import dns.rrset

_USEFUL = (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)


async def ask(question: dns.rrset.RRset, servers: Sequence[IPv4Address], timeout_s: float) -> dns.message.Message:
    """The query is made afresh, so nothing of the guest's but the name and the type leaves the host."""
    query = dns.message.make_query(question.name.canonicalize(), question.rdtype, use_edns=0)
    for server in servers or _of_the_host():
        with suppress(dns.exception.DNSException, OSError, EOFError):
            reply, _ = await dns.asyncquery.udp_with_fallback(query, str(server), timeout_s, ignore_unexpected=True)
            if reply.rcode() in _USEFUL:
                return reply
    failure = dns.message.make_response(query)
    failure.set_rcode(dns.rcode.SERVFAIL)
    return failure


def addresses_in(reply: dns.message.Message) -> list[IPv4Address]:
    """Those of the name that was asked for, through its aliases. Any other record in the reply opens nothing."""
    if not isinstance(reply, dns.message.QueryMessage) or reply.question[0].rdtype != dns.rdatatype.A:
        return []
    try:
        return [IPv4Address(record.address) for record in reply.resolve_chaining().answer or ()]
    except dns.exception.DNSException:
        return []


def _of_the_host() -> list[str]:
    """Read each time, since DHCP and VPNs rewrite the file. Without any, the C library asks the host itself."""
    try:
        return [str(server) for server in dns.resolver.Resolver().nameservers]
    except dns.resolver.NoResolverConfiguration:
        return ["127.0.0.1"]
