"""How much downloads from a guest delay creates, on the host with the stand-in VMM.

The test host and the clients of the downloads stand for a guest and for other machines, so they get a VM's priority.
"""

import asyncio
import multiprocessing
import os
import socket
import time
from contextlib import ExitStack, contextmanager
from statistics import median, quantiles

from benchmarks.control import as_clients
from benchmarks.proxy import download, fast_guest, set_session_niceness
from benchmarks.rows import Row
from benchmarks.stand_in import stand_in_host

TARGET = 1.5
DOWNLOADS = 4
ROUNDS, CREATES = 20, 25
"""Each round times that many creates without the downloads, and then as many with them."""
PAUSE_S = 0.05
"""Before each create, for the last slot's removal and the pool's refill."""
ALONE_S = 0.5
VMM_NICENESS = 10


def _download_forever(url, headers, received):
    os.setsid()
    set_session_niceness(os.getpid(), os.nice(VMM_NICENESS))
    while True:
        for count in download(url, headers, socket.MSG_TRUNC):  # discarded without a copy
            received.value += count


@contextmanager
def _downloading(host, headers):
    """Yields a function that gives the MiB a second since it was last called."""

    def rate():
        nonlocal last
        before, last = last, (sum(count.value for count in counts), time.monotonic())
        return (last[0] - before[0]) / (last[1] - before[1]) / (1 << 20)

    counts, clients, last = [multiprocessing.RawValue("q") for _ in range(DOWNLOADS)], [], (0, 0)
    with ExitStack() as undo:
        for count in counts:
            clients.append(client := multiprocessing.Process(target=_download_forever, args=(host.url, headers, count)))
            client.start()
            undo.callback(client.join)
            undo.callback(client.kill)
        host.wait(lambda: all(count.value for count in counts), what="the downloads begin")
        rate()
        yield rate
        assert all(client.is_alive() for client in clients), "a download failed"


def _creates_ms(host):
    async def work(client):
        for _ in range(CREATES):
            await asyncio.sleep(PAUSE_S)
            await client.kill(await client.create())

    return as_clients(host, 1, work)


def measure(folder):
    quiet, loaded, alone, beside_creates = [], [], [], []
    with stand_in_host(folder / "downloads") as host, fast_guest(host, VMM_NICENESS) as (_, headers):
        _creates_ms(host)  # fills the pool
        for _ in range(ROUNDS):
            quiet += _creates_ms(host)
            with _downloading(host, headers) as rate:
                time.sleep(ALONE_S)
                alone.append(rate())
                loaded += _creates_ms(host)
                beside_creates.append(rate())
    name, p99 = f"a create during {DOWNLOADS} downloads, against none", lambda times: quantiles(times, n=100)[-1]
    return [
        Row(f"p99 of {name}", p99(loaded), p99(quiet), TARGET),
        Row(f"p50 of {name}", median(loaded), median(quiet)),
        Row("those downloads, against no creates", median(beside_creates), median(alone), unit="MiB/s"),
    ]
