"""A client of Firecracker's API: JSON over HTTP/1.1, on a unix socket inside the jail."""

import asyncio
import json
import re
from contextlib import closing

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.vmm import Jail

SOCKET = "api"
MAX_REPLY_BYTES = 1 << 16


async def call(jail: Jail, method: str, path: str, body: dict[str, object]) -> None:
    """Uses a new connection each time, so that the late reply to a cancelled call cannot answer the next."""
    payload = json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n"
    reader, writer = await asyncio.open_unix_connection(sock=await jail.connect(SOCKET), limit=MAX_REPLY_BYTES)
    try:
        with closing(writer):
            writer.write(head.encode() + payload)
            reply = await reader.readuntil(b"\r\n\r\n")
            if reply.startswith(b"HTTP/1.1 2"):
                return
            length = re.search(rb"(?i)content-length: (\d+)", reply)
            fault = await reader.readexactly(min(int(length[1]), MAX_REPLY_BYTES) if length else 0)
    except (ConnectionError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        raise HostError(f"Firecracker did not answer {method} {path}") from None
    raise HostError(f"Firecracker refused {method} {path}: {fault.decode(errors='replace')}")
