"""Connections that stay open and quiet for long."""

import socket
import ssl

import aiohttp

PROBES = 3


def watch(connection: socket.socket, silence_s: float) -> None:
    """A host that loses power closes nothing. With this the kernel asks, and gives up after about `silence_s`."""
    interval_s = min(max(round(silence_s / (PROBES + 1)), 1), 3600)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, interval_s),
        (socket.TCP_KEEPINTVL, interval_s),
        (socket.TCP_KEEPCNT, PROBES),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def watchful_connector(tls: ssl.SSLContext, silence_s: float) -> aiohttp.TCPConnector:
    def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        watch(connection := socket.socket(*address[:3]), silence_s)
        return connection

    return aiohttp.TCPConnector(limit=0, ssl=tls, socket_factory=open_socket)
