"""A client of Firecracker's API: JSON over HTTP/1.1, on a unix socket inside the jail."""

import asyncio
import json
import re
from contextlib import suppress

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.vmm import Jail

SOCKET = "api"
MAX_REPLY_BYTES = 1 << 16


async def call(jail: Jail, method: str, path: str, body: dict[str, object]) -> None:
    """Uses a new connection each time, so that the late reply to a cancelled call cannot answer the next."""
    payload = json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n"
    loop, reply = asyncio.get_running_loop(), b""
    with await jail.connect(SOCKET) as connection, suppress(ConnectionError):
        connection.setblocking(False)
        await loop.sock_sendall(connection, head.encode() + payload)
        while len(reply) < MAX_REPLY_BYTES and (more := await loop.sock_recv(connection, MAX_REPLY_BYTES)):
            reply_head, blank_line, fault = (reply := reply + more).partition(b"\r\n\r\n")
            if blank_line and reply_head.startswith(b"HTTP/1.1 2"):
                return
            length = re.search(rb"(?i)content-length: (\d+)", reply_head)
            if blank_line and len(fault) >= int(length[1] if length else 0):
                raise HostError(f"Firecracker refused {method} {path}: {fault.decode(errors='replace')}")
    raise HostError(f"Firecracker did not answer {method} {path}")
