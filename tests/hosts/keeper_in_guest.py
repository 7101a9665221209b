"""Runs in a guest: keeps random chunks in memory and on disk, and reports their checksums over HTTP.
It also serves an echo, an event stream and a WebSocket.

It imports almost nothing, because an emulated guest takes seconds over http.server.
"""

import _sha1
import _socket
import binascii
import os
import select
import zlib

PATH = "/home/user/kept"
chunks = []
sizes_on_disk = []
streams = []


def grow_memory(kib):
    chunks.append(os.urandom(int(kib) << 10))
    return zlib.crc32(chunks[-1])


def grow_disk(kib, sync):
    data = os.urandom(int(kib) << 10)
    with open(PATH, "ab", buffering=0) as file:
        file.write(data)
        if sync == "sync":
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    sizes_on_disk.append(len(data))
    return zlib.crc32(data)


def memory():
    return [zlib.crc32(chunk) for chunk in chunks]


def disk():
    """What reaches the disk and comes back, not what the guest has cached."""
    os.sync()
    with open("/proc/sys/vm/drop_caches", "w") as caches:
        caches.write("1")
    with open(PATH, "ab+") as file:
        file.seek(0)
        return [zlib.crc32(file.read(size)) for size in sizes_on_disk] + list(file.read(1))


def announce(text):
    event = f"data: {text}\n\n".encode()
    for connection in streams:
        connection.sendall(b"%x\r\n%s\r\n" % (len(event), event))
    return len(streams)


def websocket(connection, request):
    """Echoes every frame, closing ones included, but takes `close [CODE]` and `drop` as orders."""
    key = request[request.lower().index(b"sec-websocket-key: ") :].split()[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
    head = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: "
    # The greeting shares a packet with the handshake, where a proxy can easily lose it.
    connection.sendall(head + binascii.b2a_base64(_sha1.sha1(key).digest(), newline=False) + b"\r\n\r\n\x81\2hi")
    with open(connection.fileno(), "rb", closefd=False) as incoming:
        while start := incoming.read(2):
            kind, short = start[:1], start[1] & 127
            extended = incoming.read({126: 2, 127: 8}.get(short, 0))
            length = int.from_bytes(extended) if extended else short
            mask = (incoming.read(4) * (length // 4 + 1))[:length]
            payload = (int.from_bytes(incoming.read(length)) ^ int.from_bytes(mask)).to_bytes(length)
            if payload == b"drop":
                return
            if payload.startswith(b"close "):
                payload = payload[6:] and int(payload[6:]).to_bytes(2)
                kind, short = b"\x88", len(payload)
            connection.sendall(kind + bytes([short]) + extended + payload)
            if kind == b"\x88":
                return


def answer(connection):
    request = b""
    while b"\r\n\r\n" not in request:
        request += connection.recv(65536) or b"GET /memory \r\n\r\n"
    name, *arguments = request.split()[1].decode()[1:].split("/")
    if name == "stream":
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        streams.append(connection)
        return
    if name == "websocket":
        if os.fork() == 0:
            websocket(connection, request)
            os._exit(0)
    elif name == "upgrade":
        connection.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
    else:
        body = request if name == "echo" else repr(globals()[name](*arguments)).encode()
        connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    connection.close()


def listen(family, *address):
    listener = _socket.socket(family)
    listener.bind(address)
    listener.listen(16)
    return listener


listeners = [
    listen(_socket.AF_INET, "", 8000),
    listen(_socket.AF_INET, "127.0.0.1", 8001),
    listen(_socket.AF_INET6, "::1", 8002),
]
if os.fork():
    os._exit(0)
while True:
    for ready in select.select(listeners, [], [])[0]:
        answer(_socket.socket(fileno=ready._accept()[0]))
