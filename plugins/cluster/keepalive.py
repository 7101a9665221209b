"""TCP keepalive for long-lived, idle connections."""

import socket
import ssl

import aiohttp

PROBES = 3


def enable_keepalive(connection: socket.socket, silence_s: float) -> None:
    """Has the kernel drop the connection after about `silence_s` without an answer, as when the peer loses power."""
    interval_s = min(max(round(silence_s / (PROBES + 1)), 1), 3600)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, interval_s),
        (socket.TCP_KEEPINTVL, interval_s),
        (socket.TCP_KEEPCNT, PROBES),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def keepalive_connector(tls: ssl.SSLContext, silence_s: float) -> aiohttp.TCPConnector:
    def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        enable_keepalive(connection := socket.socket(*address[:3]), silence_s)
        return connection

    return aiohttp.TCPConnector(limit=0, ssl=tls, socket_factory=open_socket)
