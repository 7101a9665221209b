"""Runs in a guest. Times two routes in alternating rounds, with bare sockets, so that the client hides little."""

import json
import selectors
import socket
import sys
import time
from collections import defaultdict

addresses = [socket.gethostbyname(name) for name in sys.argv[1:3]]
port, rounds, requests, streams, tokens = map(int, sys.argv[3:])
END = b"\r\n0\r\n\r\n"


def ask(connection, count, gap_s=0, delay_s=0):
    path = f"/stream?tokens={count}&gap_s={gap_s}&delay_s={delay_s}"
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())


def connect(address):
    (connection := socket.socket()).connect((address, port))
    return connection


def receive(connection):
    data = connection.recv(1 << 16)
    assert data, "the reply was cut short"
    return data


def first_byte_us(address, kept=None, delay_s=0):
    started = time.perf_counter()
    ask(connection := kept or connect(address), 1, delay_s=delay_s)
    reply, taken_s = receive(connection), time.perf_counter() - started
    while not reply.endswith(END):
        reply += receive(connection)
    assert reply.startswith(b"HTTP/1.1 200"), reply
    if not kept:
        connection.close()
    time.sleep(0.005)
    return taken_s * 1e6


def tokens_per_s(address, count, gap_s):
    started, selector = time.perf_counter(), selectors.DefaultSelector()
    for _ in range(streams):
        ask(connection := connect(address), count, gap_s)
        selector.register(connection, selectors.EVENT_READ, bytearray())
    while selector.get_map():
        for key, _ in selector.select():
            key.data.extend(receive(key.fileobj))
            if key.data.endswith(END):
                assert key.data.count(b"data: ") == count
                selector.unregister(key.fileobj).fileobj.close()
    return streams * count / (time.perf_counter() - started)


found = {address: defaultdict(list) for address in addresses}
kept = {address: connect(address) for address in addresses}
for _ in range(rounds):
    for _ in range(requests):
        for address, figures in found.items():
            figures["new"].append(first_byte_us(address))
            figures["kept"].append(first_byte_us(address, kept[address]))
            figures["slow"].append(first_byte_us(address, delay_s=0.02))
    for address, figures in found.items():
        figures["paced"].append(tokens_per_s(address, 2 * tokens, 0.02))
        figures["flat out"].append(tokens_per_s(address, 4 * tokens, 0))
print(json.dumps(list(found.values())))
