"""Runs on a test host: a stand-in for a model's server and, with a certificate, the same over HTTPS and a SOCKS5 proxy.

Each notes what reaches it in the folder's log. It needs only the standard library.
"""

import asyncio
import hashlib
import json
import os
import socket
import ssl
import sys
from pathlib import Path
from urllib.parse import parse_qsl

folder, address, port, *certificate = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), *sys.argv[4:]


def note(line):
    with (folder / "log").open("a") as log:
        log.write(line + "\n")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def serve_http(reader, writer):
    """/headers has digests of credentials, so that no reply brings one into a guest."""
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = [(name.lower(), value) for name, value in (line.split(": ", 1) for line in lines)]
            await reader.readexactly(int(dict(headers).get("content-length", 0)))
            path, _, query = first.split()[1].partition("?")
            options = dict(parse_qsl(query))
            if delay_s := float(options.get("delay_s", 0)):
                await asyncio.sleep(delay_s)
            writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            if path == "/headers":
                shown = [(n, hashlib.sha256(v.encode()).hexdigest() if "auth" in n else v) for n, v in headers]
                writer.write(chunk(json.dumps(shown).encode()))
            elif path == "/note":
                note(f"note {options['text']} {dict(headers).get('agentenv-sandbox-id')}")
            elif path == "/gated":
                writer.write(chunk(b"before\n"))
                note(f"waiting {options['until']}")
                while not (folder / options["until"]).exists():
                    await asyncio.sleep(0.05)
                writer.write(chunk(b"after\n"))
            else:
                for _ in range(int(options["tokens"])):
                    writer.write(chunk(b"data: %b\n\n" % (b"x" * 192)))
                    await writer.drain()
                    await asyncio.sleep(float(options["gap_s"]))
            writer.write(chunk(b""))
            if ("connection", "close") in headers:
                break
    except (EOFError, OSError):
        pass
    writer.close()


async def copy(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()


async def serve_socks(reader, writer):
    """Whatever is asked for, it connects to that port of its own host."""

    async def counted():
        return await reader.readexactly((await reader.readexactly(1))[0])

    await reader.readexactly(1)
    await counted()
    writer.write(b"\5\2")
    await reader.readexactly(1)
    user, password = await counted(), await counted()
    writer.write(b"\1\0")
    kind = (await reader.readexactly(4))[3]
    to = (await counted()).decode() if kind == 3 else socket.inet_ntoa(await reader.readexactly(4))
    to_port = int.from_bytes(await reader.readexactly(2))
    note(f"socks {user.decode()} {hashlib.sha256(password).hexdigest()} {to}:{to_port}")
    theirs = await asyncio.open_connection("127.0.0.1", to_port)
    writer.write(b"\5\0\0\1" + bytes(6))
    await asyncio.gather(copy(reader, theirs[1]), copy(theirs[0], writer), return_exceptions=True)


async def main():
    for listener, (handler, tls) in listeners.items():
        await asyncio.start_server(handler, sock=listener, ssl=tls, backlog=1024)
    await asyncio.Future()


listeners = {socket.create_server((address, port)): (serve_http, None)}
if certificate:
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*certificate)
    for number, served in {443: (serve_http, context), 1080: (serve_socks, None), 1443: (serve_socks, context)}.items():
        listeners[socket.create_server((address, number))] = served
if pid := os.fork():  # the caller goes on once all of them listen
    print(pid)
    sys.exit()
os.setsid()
for fd in range(3):
    os.dup2(os.open(os.devnull, os.O_RDWR), fd)
asyncio.run(main())
