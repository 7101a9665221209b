"""Runs in a guest: keeps random chunks in memory and on disk, and reports their checksums over HTTP.

It imports almost nothing, because an emulated guest takes seconds over http.server.
"""

import _socket
import os
import time
import zlib

PATH = "/home/user/kept"
chunks = []
sizes_on_disk = []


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


def stream(connection):
    connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
    if os.fork() == 0:
        time.sleep(86400)


def echo(connection, request):
    connection.sendall(
        b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(request), request)
    )


def answer(connection):
    request = b""
    while b"\r\n\r\n" not in request:
        request += connection.recv(65536) or b"GET /memory \r\n\r\n"
    name, *arguments = request.split()[1].decode()[1:].split("/")
    if name == "stream":
        return stream(connection)
    if name == "echo":
        return echo(connection, request)
    return echo(connection, repr(globals()[name](*arguments)).encode())


listener = _socket.socket()
listener.bind(("", 8000))
listener.listen(16)
if os.fork():
    os._exit(0)
while True:
    accepted = _socket.socket(fileno=listener._accept()[0])
    answer(accepted)
    accepted.close()
