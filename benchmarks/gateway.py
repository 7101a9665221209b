"""A named service beside an allowed direct route to the same kind of server, as a client in one guest sees them."""

import json
from pathlib import Path
from statistics import median

from benchmarks.rows import Row
from tests.hosts.gateway import PORT, restarted_with, servers_of
from tests.hosts.internet import FIRST, internet_around
from tests.scenarios.shell import run

STREAMS = 200
TARGET = 1.2


def measure(host):
    rounds, requests, tokens = (3, 10, 5) if host.emulated_twice else (7, 40, 50)
    with (
        servers_of(host) as servers,
        restarted_with(host, gateway=servers.settings),
        internet_around(host) as internet,
        servers.in_the_world(internet),
    ):
        sandbox = host.create(network={"allow_out": ["inference.internal", FIRST], "deny_out": ["0.0.0.0/0"]})
        try:
            sandbox.files.write("client.py", Path(__file__).with_name("gateway_in_guest.py").read_text())
            sizes = f"{PORT} {rounds} {requests} {STREAMS} {tokens}"
            ours, direct = json.loads(run(sandbox, f"python3 -IS client.py inference.internal {FIRST} {sizes}"))
        finally:
            sandbox.kill()

    def row(name, key, target, **options):
        return Row(f"gateway: {name}", median(ours[key]), median(direct[key]), target, **options)

    rate = {"unit": "tokens/s", "higher_is_better": True}
    return [
        row("first byte, on a new connection", "new", TARGET, unit="µs"),
        row("first byte, on a kept connection", "kept", TARGET, unit="µs"),
        row("first byte, from a server that takes 20 ms", "slow", TARGET, unit="µs"),
        row(f"{STREAMS} streams of 50 tokens a second", "paced", round(1 / TARGET, 3), **rate),
        row(f"{STREAMS} streams, flat out", "flat out", round(1 / TARGET, 3), **rate),
    ]
