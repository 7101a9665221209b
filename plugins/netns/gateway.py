"""One sandbox's firewall, resolver, diversion and record of connections, in the network daemon.

An allowed name's addresses are added to the firewall before the guest sees the DNS answer. Only this class writes the
firewall, one change at a time, so a slow answer cannot allow what a newer policy denies.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from ipaddress import IPv4Address
from typing import Self

import dns.message
import dns.name
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset
from pydantic import BaseModel, ConfigDict

from agentenv_host.plugin.files import write_whole
from agentenv_host.plugin.network import GATEWAY_ADDRESS, Diversion, Endpoint
from agentenv_plugins.netns import conntrack, leftovers, namespace, nftables, sandbox_rules, upstream
from agentenv_plugins.netns.diverter import Diverter
from agentenv_plugins.netns.dns_server import DnsServer
from agentenv_plugins.netns.policy import Policy
from agentenv_plugins.netns.protocol import DNS_PORT, Assignment, Places
from agentenv_plugins.netns.recorder import Recorder
from agentenv_plugins.netns.statements import Json

log = logging.getLogger(__name__)

MAX_LEARNED = 1024
ENDPOINT_TTL_S = 60
OWN_SOCKETS = 3
"""The resolver's and the recorder's."""
VACANCY_WAITS_S = (0, 0.002, 0.01, 0.03, 0.1, 0.3, 0.5, 1)
"""Clients' sockets close a moment after the VM ends, and the kernel frees some a moment after that."""


class State(BaseModel):
    """Saved on every change, for a restarted daemon to recover from."""

    model_config = ConfigDict(frozen=True)
    assignment: Assignment
    learned: tuple[tuple[str, IPv4Address], ...] = ()
    """Allowed names and what they resolved to, oldest first."""

    def addresses(self) -> set[IPv4Address]:
        return {address for _, address in self.learned}

    def endpoints(self) -> Sequence[Endpoint]:
        return self.assignment.diversion.endpoints if self.assignment.diversion else ()

    def names_of(self, address: IPv4Address) -> list[str]:
        """Newest first."""
        own = [each.name for each in self.endpoints() if each.address == address]
        return own or [name.removesuffix(".") for name, found in reversed(self.learned) if found == address]

    def with_answer(self, name: dns.name.Name, addresses: Sequence[IPv4Address]) -> "State":
        resolved = dict.fromkeys((name.canonicalize().to_text(), address) for address in addresses)
        learned = (*(pair for pair in self.learned if pair not in resolved), *resolved)
        return self.model_copy(update={"learned": learned[-MAX_LEARNED:]})

    def with_assignment(self, assignment: Assignment) -> "State":
        """Names that are still allowed keep their addresses, and so their open connections."""
        allowed = Policy.of(assignment.egress).allowed
        learned = tuple(pair for pair in self.learned if allowed.has(dns.name.from_text(pair[0])))
        return State(assignment=assignment, learned=learned)


class Gateway:
    def __init__(self, places: Places, slot: int, state: State) -> None:
        self._places, self._slot = places, slot
        self._namespace, self._state_file = places.namespace(slot), places.state(slot)
        self._state = state
        self._policy = Policy.of(state.assignment.egress)
        self._changing = asyncio.Lock()
        self._closed = False
        self._stray_packets = 0
        self._diverter: Diverter | None = None
        with ExitStack() as undo:
            self._recorder = Recorder(self._namespace, places.connections(slot), self._names_of)
            undo.callback(self._recorder.close)
            with namespace.entered(self._namespace):
                self._server = DnsServer((GATEWAY_ADDRESS, DNS_PORT), self._answer)
            undo.pop_all()

    @classmethod
    async def open(cls, places: Places, slot: int, state: State) -> Self:
        gateway = cls(places, slot, state)
        async with AsyncExitStack() as undo:
            undo.push_async_callback(gateway.close)
            await gateway.reassign(state.assignment)
            undo.pop_all()
        gateway._server.start()
        return gateway

    async def reassign(self, assignment: Assignment) -> None:
        async with self._changing:
            state, policy = self._state.with_assignment(assignment), Policy.of(assignment.egress)
            await self._divert(assignment.diversion)
            await self._commit(state, sandbox_rules.ruleset(assignment, policy, state.addresses()))
            self._state, self._policy = state, policy

    async def close(self) -> None:
        async with self._changing:  # a change in progress must not reach the slot's next namespace
            if not self._closed:
                self._closed = True
                self._server.close()
                self._recorder.close()
                await self._divert(None)

    async def _divert(self, diversion: Diversion | None) -> None:
        if self._diverter and not (diversion and diversion.label == self._diverter.diversion.label):
            await self._diverter.close()
            self._diverter = None
        if diversion:
            self._diverter = self._diverter or Diverter(self._namespace, diversion, self._names_of)
            self._diverter.diversion = diversion

    def _names_of(self, address: IPv4Address) -> list[str]:
        return self._state.names_of(address)

    # Between guests.

    async def wipe(self) -> Self | None:
        """The gateway for the slot's next guest, or None if the namespace is not fit for one.

        One that its guest has used is replaced, and so are its firewall's sets and rate limits.
        """
        if not (self.was_used() or self._diverter):
            return self if await self._is_vacant() else None
        await self.close()
        is_vacant = await self._is_vacant()  # before the netlink sockets below, which the kernel is slow to free
        await self.forget_traffic()
        if not is_vacant:
            return None
        with namespace.entered(self._namespace):
            stray_packets = leftovers.stray_packets()
        self._places.connections(self._slot).unlink(missing_ok=True)
        assignment = self._state.assignment.model_copy(update={"diversion": None})
        successor = await self.open(self._places, self._slot, State(assignment=assignment))
        successor._stray_packets = stray_packets
        return successor

    def was_used(self) -> bool:
        with namespace.entered(self._namespace):
            return leftovers.stray_packets() != self._stray_packets

    async def forget_traffic(self) -> None:
        def forget() -> None:
            conntrack.forget_from(self._state.assignment.address)  # on the host first, so that no more arrives
            with namespace.entered(self._namespace):
                conntrack.forget_all()
                leftovers.forget_routes()

        await asyncio.to_thread(forget)

    async def _is_vacant(self) -> bool:
        for wait_s in VACANCY_WAITS_S:
            if wait_s:
                await asyncio.sleep(wait_s)
            with namespace.entered(self._namespace):
                if not (left := leftovers.beyond(0 if self._closed else OWN_SOCKETS)):
                    return True
        log.info("%s is not used again, since these are left in it: %s", self._namespace, left)
        return False

    # DNS.

    async def _answer(self, query: dns.message.Message) -> dns.message.Message:
        (question,) = query.question
        reply = dns.message.make_response(query, recursion_available=True)
        name = question.name.canonicalize().to_text(omit_final_dot=True)
        if question.rdclass != dns.rdataclass.IN or not self._policy.resolves(question.name):
            reply.set_rcode(dns.rcode.REFUSED)
            if question.rdtype != dns.rdatatype.AAAA:  # which comes with each query for an address
                self._recorder.note_refused(name)
        elif addresses := [str(each.address) for each in self._state.endpoints() if each.name == name]:
            if question.rdtype == dns.rdatatype.A:
                reply.answer = [dns.rrset.from_text(question.name, ENDPOINT_TTL_S, "IN", "A", *addresses)]
        elif question.rdtype != dns.rdatatype.AAAA:  # guests have no IPv6, so such an address would only delay them
            assignment = self._state.assignment
            found = await upstream.ask(question, assignment.dns_servers, assignment.dns_timeout_s)
            # Shielded, or a connection's timeout could leave the firewall and our state out of sync.
            await asyncio.shield(self._learn(question.name, upstream.addresses_in(found)))
            reply.set_rcode(found.rcode())
            reply.answer, reply.authority = found.answer, found.authority
        return reply

    async def _learn(self, name: dns.name.Name, addresses: Sequence[IPv4Address]) -> None:
        async with self._changing:
            if self._closed or not self._policy.allowed.has(name):
                return
            before, after = self._state, self._state.with_answer(name, addresses)
            if set(before.learned) != set(after.learned):
                commands = sandbox_rules.update_learned(before.addresses(), after.addresses())
                await self._commit(after, commands)
            self._state = after

    async def _commit(self, state: State, commands: Sequence[Json]) -> None:
        def write() -> None:
            if commands:
                with namespace.entered(self._namespace):
                    nftables.run(commands, never_lists=True)
            write_whole(self._state_file, state.model_dump_json(), durable=False)

        await asyncio.to_thread(write)
