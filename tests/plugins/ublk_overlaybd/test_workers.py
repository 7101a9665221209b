"""The engine's threads, behind real FUSE files: few while requests are quick, and enough when some are slow."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.hosts.host import TIMEOUT_SCALE, eventually

CONTENT = random.Random(1).randbytes(64 << 10)
LOCAL = 2
LAZY = range(3, 103)
"""More than the pool's limit. All are one disk: the kernel would let a single file have one write at a time."""
PATIENCE_S = 20 * TIMEOUT_SCALE


class Server:
    def __init__(self, folder, process, clients):
        self.folder, self.process, self.clients = folder, process, clients

    def begin(self, node, call, *arguments):
        def request():
            with (self.folder / f"fuse/{node}").open("r+b", buffering=0) as file:
                return call(file.fileno(), *arguments)

        return self.clients.submit(request)

    def await_lines(self, line, count=1):
        lines = self.clients.submit(lambda: [self.process.stdout.readline() for _ in range(count)])
        assert lines.result(PATIENCE_S) == [line] * count

    def release(self):
        self.process.stdin.write(b"\n")

    def threads(self):
        return len(os.listdir(f"/proc/{self.process.pid}/task"))

    def check_the_local_disk(self):
        assert self.begin(LOCAL, os.pwrite, b"new", 1).result(PATIENCE_S) == 3
        self.begin(LOCAL, os.fsync).result(PATIENCE_S)
        assert self.begin(LOCAL, os.pread, 8192, 0).result(PATIENCE_S) == CONTENT[:1] + b"new" + CONTENT[4:8192]


@pytest.fixture
def server(tmp_path):
    (tmp_path / "image").write_bytes(CONTENT)
    argv = [sys.executable, "-P", Path(__file__).with_name("stalling_server.py"), tmp_path, *map(str, LAZY)]
    with (
        ThreadPoolExecutor(2 * len(LAZY)) as clients,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process,
    ):
        server = Server(tmp_path, process, clients)
        server.await_lines(b"ready\n")
        yield server
        process.communicate(timeout=PATIENCE_S)


def test_any_number_of_stalled_reads_hold_up_nothing_else_and_most_threads_end_afterwards(server):
    reads = [server.begin(node, os.pread, 100, node) for node in LAZY]
    server.await_lines(b"stalled\n", len(LAZY))
    server.check_the_local_disk()
    server.release()
    assert [read.result(PATIENCE_S) for read in reads] == [CONTENT[node : node + 100] for node in LAZY]
    eventually(lambda: server.threads() < len(LAZY) / 4, PATIENCE_S)
    server.check_the_local_disk()


def test_writes_that_queue_behind_a_slow_one_hold_up_no_other_disk(server):
    nodes = LAZY[:32]
    writes = [server.begin(node, os.pwrite, bytes([node]), node) for node in nodes]  # each needs its block's rest
    server.await_lines(b"stalled\n")
    eventually(lambda: server.threads() > len(nodes), PATIENCE_S)
    server.check_the_local_disk()
    assert not any(write.done() for write in writes)
    server.release()
    assert [write.result(PATIENCE_S) for write in writes] == [1] * len(nodes)
    expected = CONTENT[: nodes.start] + bytes(nodes) + CONTENT[nodes.stop : 4096]
    assert server.begin(LAZY[0], os.pread, 4096, 0).result(PATIENCE_S) == expected
