"""Runs in a guest: `POST /<number>` adds that to a log in memory and on disk, and returns both copies.

A pause may come at any point of a request, whose connection is then dead. So it never waits for any one of them.
"""

import _socket
import os
import select

log = []
file = os.open("/home/user/log", os.O_RDWR | os.O_CREAT | os.O_APPEND)


def append(number):
    log.append(number)
    os.write(file, b"%d " % number)
    os.fsync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    return repr([log, [int(word) for word in os.pread(file, 1 << 20, 0).split()]]).encode()


def answer(connection):
    request = connection.recv(65536)
    if request.startswith(b"POST /") and request.endswith(b"\r\n\r\n"):
        body = append(int(request.split()[1][1:]))
        connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


listener = _socket.socket()
listener.bind(("", 8000))
listener.listen(64)
if os.fork():
    os._exit(0)
waiting = [listener]
while True:
    for ready in select.select(waiting, [], [])[0]:
        if ready is listener:
            waiting.append(_socket.socket(fileno=listener._accept()[0]))
            continue
        try:
            answer(ready)
        except ConnectionError:
            pass
        finally:
            waiting.remove(ready)
            ready.close()
