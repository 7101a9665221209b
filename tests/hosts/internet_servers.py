"""Runs on a test host: an echo service, a sink for datagrams and, if given an address for it, a name server.

Each notes what reaches it in the folder's log. It needs only the standard library.
"""

import json
import os
import socket
import socketserver
import struct
import sys
import threading
from pathlib import Path

folder, port, *resolver = Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]


def note(line):
    with (folder / "log").open("a") as log:
        log.write(line + "\n")


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        note(f"connection {self.request.getsockname()[0]}")
        self.wfile.write(f"{self.client_address[0]}\n".encode())
        for line in self.rfile:
            self.wfile.write(line)


class Sink(socketserver.BaseRequestHandler):
    def handle(self):
        note(f"datagram {self.request[0].decode()}")


class Names(socketserver.BaseRequestHandler):
    """Answers through an alias, as the names of most real services are."""

    def handle(self):
        query, endpoint = self.request
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        note(f"query {'.'.join(labels)}")
        address = json.loads((folder / "names").read_text()).get(".".join(labels))
        reply = query[:2] + struct.pack("!5H", 0x8180 if address else 0x8183, 1, 2 if address else 0, 0, 0)
        reply += query[12 : end + 5]
        if address:
            alias = b"\x03cdn\x04test\x00"
            reply += b"\xc0\x0c" + struct.pack("!HHIH", 5, 1, 60, len(alias)) + alias
            reply += alias + struct.pack("!HHIH", 1, 1, 60, 4) + socket.inet_aton(address)
        endpoint.sendto(reply, self.client_address)


socketserver.TCPServer.allow_reuse_address = True
servers = [socketserver.ThreadingTCPServer(("", port), Echo), socketserver.UDPServer(("", port), Sink)]
servers += [socketserver.UDPServer((address, 53), Names) for address in resolver]
if pid := os.fork():  # the caller goes on once all of them listen
    print(pid)
    sys.exit()
os.setsid()
for fd in range(3):
    os.dup2(os.open(os.devnull, os.O_RDWR), fd)
for server in servers:
    threading.Thread(target=server.serve_forever).start()
