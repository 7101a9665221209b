"""Notices when the host gains an interface, on which replies to guests may arrive and must be forwarded."""

import asyncio
import errno
import logging
import socket

from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.netns import host_router, host_rules

log = logging.getLogger(__name__)

RECHECK_S = 30
"""Another program may turn forwarding off, which is no event of a link."""
_RTMGRP_LINK = 1
_IFLA_IFNAME = (3).to_bytes(2, "little")
_OURS = _IFLA_IFNAME + host_rules.LINK_PREFIX.encode()
_MAX_EVENT_BYTES = 1 << 13


def subscribe() -> socket.socket:
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
    events.bind((0, _RTMGRP_LINK))
    return events


async def keep_forwarding(events: socket.socket) -> None:
    """Until it is cancelled. It closes the socket."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def read() -> None:
        try:
            if _OURS not in events.recv(_MAX_EVENT_BYTES):
                changed.set()
        except OSError as error:
            if error.errno == errno.ENOBUFS:  # some were dropped
                changed.set()

    loop.add_reader(events.fileno(), read)
    try:
        while True:
            recheck = loop.call_later(RECHECK_S, changed.set)
            await changed.wait()
            recheck.cancel()
            changed.clear()
            forwarding = loop.run_in_executor(None, host_router.forward_replies)
            try:
                await asyncio.shield(forwarding)
            except (AgentenvError, OSError) as error:
                log.error("cannot forward replies to guests from every interface: %s", error)
            finally:
                await asyncio.wait([forwarding])  # or it could undo the cleanup that follows
    finally:
        loop.remove_reader(events.fileno())
        events.close()
