"""The networking provider: a namespace for each VM, and from its first egress policy on, an uplink to the host.

The agent opens its sockets to a guest inside the namespace. That gets another guest only once no such socket is left,
so a connection cannot reach a later guest of the same slot. The host's own networking is not touched until some sandbox
needs an uplink.
"""

import asyncio
import contextvars
import logging
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from agentenv_host.plugin import linux, network
from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.errors import AgentenvError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.local_addresses import is_local
from agentenv_host.plugin.provider import Check, Demand
from agentenv_host.plugin.sockets import reset_on_close
from agentenv_plugins.netns import (
    address_blocks,
    host_rules,
    namespace,
    nftables,
    other_firewalls,
    recorder,
    tap,
    uplink,
)
from agentenv_plugins.netns.client import NetworkDaemon
from agentenv_plugins.netns.host_router import HostRouter
from agentenv_plugins.netns.host_watcher import HostWatcher
from agentenv_plugins.netns.limits import network_checks
from agentenv_plugins.netns.protocol import Assignment, Places
from agentenv_plugins.netns.settings import NetnsSettings

log = logging.getLogger(__name__)

DNS_TIMEOUT_S = 2


class NamespaceNetworking(network.Networking):
    name = "netns"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._settings = host.settings(NetnsSettings)
        self._closed = self._settings.closed_ranges()
        self._places = Places(host.runtime)
        self._daemon = NetworkDaemon(host, self._places)
        self._block: IPv4Network | None = None
        self._preparing = asyncio.Lock()
        self._router = HostRouter(host.tag)
        self._watcher: asyncio.Task[None] | None = None

    def checks(self) -> Sequence[Check]:
        return [
            Check(f"tap devices ({tap.TUN})", tap.TUN.exists(), "modprobe tun"),
            Check(nftables.LIBRARY, nftables.is_installed(), "apt install libnftables1"),
            Check(
                "Linux 5.14, to tell network namespaces apart", linux.kernel_version() >= (5, 14), "upgrade the kernel"
            ),
            *other_firewalls.checks(),
        ]

    def checks_for(self, demand: Demand) -> Sequence[Check]:
        return network_checks(demand, self._settings)

    async def start(self) -> None:
        self._places.namespaces.mkdir(exist_ok=True)
        self._places.folder.mkdir(exist_ok=True)
        namespace.find_again(paths := list(map(self._places.namespace, self._places.slots_with_namespace())))
        for path in paths:
            namespace.point_here(path)
        if self._places.slots_with_state():
            try:
                with host_failure("watch the host's firewall"):
                    self._block = await self._prepare_host()
            except AgentenvError as error:  # the next create tries again, and running sandboxes need their agent
                log.error("%s", error)

    async def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        await self._daemon.stop_watching()
        if self._places.host_namespace.exists() and not self._places.slots_with_state():
            await self._daemon.end()
            await asyncio.to_thread(self._clean_up_host)

    async def attach(self, slot: int, uid: int) -> Path:
        with host_failure("make the sandbox's network"):
            await asyncio.to_thread(tap.build, self._places.namespace(slot), uid)
        return self._places.namespace(slot)

    async def set_policy(self, slot: int, policy: network.EgressPolicy) -> None:
        await self._assign(slot, policy, None)

    async def divert(self, slot: int, policy: network.EgressPolicy, diversion: network.Diversion) -> None:
        await self._assign(slot, policy, diversion)

    async def connections(self, slot: int) -> ConnectionLog:
        await self._daemon.require_current()
        with host_failure("read the sandbox's record of connections"):
            return recorder.read(self._places.connections(slot))

    def is_closed(self, address: IPv4Address) -> bool:
        return any(address in each for each in self._closed) or is_local(address)

    async def _assign(self, slot: int, policy: network.EgressPolicy, diversion: network.Diversion | None) -> None:
        with host_failure("give the sandbox a way out"):
            async with self._preparing:
                if not self._block:
                    self._block = await self._prepare_host()
            assignment = Assignment(
                egress=policy,
                address=self._block[slot],
                closed=self._closed,
                max_connections=self._settings.max_connections,
                dns_servers=self._settings.dns_servers,
                dns_timeout_s=DNS_TIMEOUT_S * self._host.timeout_scale,
                diversion=diversion,
            )
            if diversion:
                await self._daemon.require_current()
            await self._daemon.assign(slot, assignment)  # first, so that there is never a link without a firewall
            await asyncio.to_thread(self._connect, slot, assignment.address)

    def open_socket(self, slot: int) -> socket.socket:
        with namespace.entered(self._places.namespace(slot)):
            connection = socket.socket()
        # Close with a reset. A FIN to a stopped VM would be retransmitted for minutes, keeping the namespace alive.
        reset_on_close(connection)
        return connection

    async def wipe(self, slot: int) -> bool:
        return await self._daemon.wipe(slot)

    async def release(self, slot: int) -> None:
        await asyncio.to_thread(uplink.remove, host_rules.link_name(self._host.tag, slot))
        if self._block or self._places.state(slot).exists():  # a call that timed out may still take effect
            await self._daemon.assign(slot, None)
        await asyncio.to_thread(namespace.remove, self._places.namespace(slot))

    async def _prepare_host(self) -> IPv4Network:
        with ExitStack() as undo:
            watcher = undo.enter_context(closing(HostWatcher(self._router)))  # first, so that no change is missed
            block = await asyncio.to_thread(self._set_up_host)
            undo.pop_all()
        self._watcher = asyncio.create_task(watcher.run(), context=contextvars.Context())
        return block

    def _set_up_host(self) -> IPv4Network:
        """The namespace is pinned first and unpinned last, so the pin tells a later agent that cleanup is needed."""
        namespace.remove(self._places.host_namespace)
        namespace.pin(self._places.host_namespace)
        self._router.install()
        self._router.forward_replies()
        return address_blocks.claim(self._host.runtime, self._settings.address_pool)

    def _clean_up_host(self) -> None:
        self._router.uninstall()
        address_blocks.release(self._host.runtime)
        namespace.remove(self._places.host_namespace)

    def _connect(self, slot: int, address: IPv4Address) -> None:
        if not uplink.exists(link := host_rules.link_name(self._host.tag, slot)):
            uplink.build(link, self._places.namespace(slot), address)
