"""Keeps a sandbox's record of connections in a file, from the packets that its firewall logs through netlink."""

import asyncio
import logging
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address
from pathlib import Path

from agentenv_host.plugin.connections import Attempts, ConnectionLog
from agentenv_host.plugin.files import write_whole
from agentenv_host.plugin.local_addresses import is_local
from agentenv_plugins.netns import namespace, netlink
from agentenv_plugins.netns.protocol import ALLOWED, LOG_GROUP

log = logging.getLogger(__name__)

WRITE_INTERVAL_S = 0.25
MAX_NAME_LENGTH = 253
_COPIED_BYTES = 64
"""The longest IP header, and the ports."""
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp"}

# From <linux/netfilter/nfnetlink_log.h>.
_PACKET, _CONFIG = 0x400, 0x401
_COMMAND, _MODE, _THRESHOLD = 1, 2, 5
_BIND, _COPY_PACKET = 1, 2
_PAYLOAD, _PREFIX = 9, 10
_SUBSCRIPTION = netlink.message(
    _CONFIG,
    netlink.ACKNOWLEDGED,
    struct.pack("!2xH", LOG_GROUP)
    + netlink.attribute(_COMMAND, struct.pack("B3x", _BIND))
    + netlink.attribute(_MODE, struct.pack("!IB3x", _COPIED_BYTES, _COPY_PACKET))
    + netlink.attribute(_THRESHOLD, struct.pack("!I", 1)),
)


def read(file: Path) -> ConnectionLog:
    try:
        return ConnectionLog.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return ConnectionLog()


class Recorder:
    def __init__(self, path: Path, file: Path, names_of: Callable[[IPv4Address], Sequence[str]]) -> None:
        self._file, self._names_of = file, names_of
        self._log = read(file)
        self._unwritten: list[Attempts] = []
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        with ExitStack() as undo, namespace.entered(path):
            self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETLINK_NETFILTER)
            undo.enter_context(self._kernel).send(_SUBSCRIPTION)
            while netlink.HEADER.unpack_from(self._kernel.recv(1 << 16, socket.MSG_PEEK))[1] == _PACKET:
                self._kernel.recv(1 << 16)  # a guest that already runs has overtaken the acknowledgement
            netlink.await_acknowledgement(self._kernel)
            undo.pop_all()
        self._kernel.setblocking(False)
        self._loop.add_reader(self._kernel, self._receive)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._kernel)
        self._kernel.close()

    def note_refused(self, name: str) -> None:
        self._note(Attempts(False, "dns", None, None, name[:MAX_NAME_LENGTH], 1, now := time.time(), now))

    def _receive(self) -> None:
        with suppress(OSError):  # as when the kernel had no room for some
            for message in netlink.split(self._kernel.recv(1 << 16)):
                if netlink.HEADER.unpack_from(message)[1] == _PACKET:
                    found = netlink.attributes(message[netlink.HEADER.size + 4 :])
                    self._note_packet(found[_PAYLOAD], allowed=found[_PREFIX].startswith(ALLOWED.encode()))

    def _note_packet(self, packet: bytes, *, allowed: bool) -> None:
        """The kernel has checked its IP header, and nothing after that."""
        address, protocol = IPv4Address(packet[16:20]), _PROTOCOLS.get(packet[9], str(packet[9]))
        port = int.from_bytes(packet[(packet[0] & 0xF) * 4 :][2:4]) if protocol in ("tcp", "udp") else None
        allowed, name = allowed and not is_local(address), next(iter(self._names_of(address)), None)
        self._note(Attempts(allowed, protocol, str(address), port, name, 1, now := time.time(), now))

    def _note(self, attempt: Attempts) -> None:
        self._unwritten.append(attempt)
        if not self._timer:
            self._timer = self._loop.call_later(0, self._write)

    def _write(self) -> None:
        self._timer = None
        if self._unwritten:
            self._log, self._unwritten = self._log.plus(self._unwritten), []
            self._timer = self._loop.call_later(WRITE_INTERVAL_S, self._write)
            try:
                write_whole(self._file, self._log.model_dump_json(), durable=False)
            except OSError as error:
                log.error("cannot write %s: %s", self._file, error)
