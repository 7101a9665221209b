"""Forwards DNS queries to the host's name servers, from the host's namespace, so that a stub on loopback works."""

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
    """Builds a new query, so that only the name and the type from the guest's query leave the host."""
    query = dns.message.make_query(question.name.canonicalize(), question.rdtype, use_edns=0)
    for server in servers or _host_nameservers():
        with suppress(dns.exception.DNSException, OSError, EOFError):
            reply, _ = await dns.asyncquery.udp_with_fallback(query, str(server), timeout_s, ignore_unexpected=True)
            if reply.rcode() in _USEFUL:
                return reply
    failure = dns.message.make_response(query)
    failure.set_rcode(dns.rcode.SERVFAIL)
    return failure


def addresses_in(reply: dns.message.Message) -> list[IPv4Address]:
    """The A records of the queried name, following CNAMEs. Unrelated records in the reply are ignored."""
    if not isinstance(reply, dns.message.QueryMessage) or reply.question[0].rdtype != dns.rdatatype.A:
        return []
    try:
        return [IPv4Address(record.address) for record in reply.resolve_chaining().answer or ()]
    except dns.exception.DNSException:
        return []


def _host_nameservers() -> list[str]:
    """Reads resolv.conf each time, since DHCP and VPNs rewrite it. With no servers, uses loopback as libc does."""
    try:
        return [str(server) for server in dns.resolver.Resolver().nameservers]
    except dns.resolver.NoResolverConfiguration:
        return ["127.0.0.1"]
