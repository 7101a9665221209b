"""Which addresses an answer opens, and for how long."""

from ipaddress import IPv4Address

import dns.message
import dns.name
import dns.rrset

from agentenv_host.plugin.network import EgressPolicy
from agentenv_plugins.netns import sandbox_rules, upstream
from agentenv_plugins.netns.gateway import MAX_LEARNED, State
from agentenv_plugins.netns.protocol import Assignment

ONE, TWO, THREE = (IPv4Address(f"203.0.113.{number}") for number in (1, 2, 3))
name = dns.name.from_text


def allowing(*names):
    egress = EgressPolicy(allow=names, internet_access=False)
    return Assignment(egress=egress, address=ONE, closed=(), max_connections=1, dns_servers=(), dns_timeout_s=1)


def test_only_the_addresses_of_the_name_asked_for_count():
    reply = dns.message.make_response(dns.message.make_query("a.test.", "A"))
    for owner, kind, value in (("a.test.", "CNAME", "b.test."), ("b.test.", "A", ONE), ("c.test.", "A", TWO)):
        reply.answer.append(dns.rrset.from_text(owner, 60, "IN", kind, str(value)))
    assert upstream.addresses_in(dns.message.from_wire(reply.to_wire())) == [ONE]


def test_an_address_stays_open_while_any_of_its_names_is_allowed():
    state = (
        State(assignment=allowing("*.test")).with_answer(name("a.test"), [ONE, TWO]).with_answer(name("b.test"), [TWO])
    )
    assert state.with_assignment(allowing("b.test")).addresses() == {TWO}


def test_the_least_recently_resolved_address_makes_room():
    state = State(assignment=allowing("*.test")).with_answer(name("a.test"), [ONE]).with_answer(name("b.test"), [TWO])
    state = state.with_answer(name("a.test"), [ONE])
    for number in range(MAX_LEARNED - 1):
        state = state.with_answer(name(f"n{number}.test"), [THREE])
    assert (len(state.learned), state.addresses()) == (MAX_LEARNED, {ONE, THREE})


def test_the_firewall_is_told_only_the_difference():
    commands = sandbox_rules.update_learned({ONE, TWO}, {TWO, THREE})
    changes = [(verb, what["element"]["elem"]) for command in commands for verb, what in command.items()]
    assert changes == [("delete", [str(ONE)]), ("add", [str(THREE)])]
