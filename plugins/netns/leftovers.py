"""What a guest and its clients have left in the calling thread's namespace, from the kernel's counters."""

import re

_SOCKETS = re.compile(rb"sockets: used (\d+).*FRAG: inuse (\d+)", re.DOTALL)
_PERMANENT_NEIGHBOURS = 2
"""The guest, and the uplink's next hop."""


def stray_packets() -> int:
    """Grows with each packet that is not part of a connection from the host to the guest.

    While it stands still, no connection is tracked, no name is resolved, and no route learns anything.
    """
    ip_names, ip, *lines = _read("snmp").splitlines()
    tcp_names, tcp = (line for line in lines if line.startswith(b"Tcp:"))
    counts = dict(zip((ip_names + b" " + tcp_names).split(), (ip + b" " + tcp).split(), strict=True))
    return int(counts[b"InReceives"]) - int(counts[b"InSegs"]) + int(counts[b"PassiveOpens"])


def beyond(own_sockets: int) -> dict[str, int]:
    """What cannot be wiped, by kind. Through a socket or an open tap, a later guest could be reached."""
    ((sockets, fragments),) = _SOCKETS.findall(_read("sockstat"))
    neighbours = _read("arp").count(b"\n") - 1 - _PERMANENT_NEIGHBOURS
    counts = {"sockets": int(sockets) - own_sockets, "fragments": int(fragments), "neighbours": neighbours}
    return {kind: count for kind, count in counts.items() if count}


def forget_routes() -> None:
    """Drops what ICMP has taught them, such as a path's MTU."""
    with open("/proc/sys/net/ipv4/route/flush", "wb", buffering=0) as switch:
        switch.write(b"1")


def _read(name: str) -> bytes:
    with open(f"/proc/thread-self/net/{name}", "rb", buffering=0) as file:
        return file.read(1 << 13)
