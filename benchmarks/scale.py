"""Two agents side by side, one with 10 paused sandboxes on record and one with 10,000, asked in turn."""

import asyncio
import http.client
import json
import os
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from agentenv_host.vm.host_usage import cpu_seconds
from benchmarks.rows import Row, timed
from tests.hosts.host import API_KEY
from tests.hosts.local import local_host
from tests.hosts.multiplying import multiply_paused

FEW, MANY = 10, 10_000
ROUNDS, LOOKS = 30, 10
TARGET = 1.2
TARGETED = "create", "get", "list page"


class Side:
    """One connection, so that the client adds as little as it can to both sides."""

    def __init__(self, host, count):
        self.host = host
        for number in range(FEW):
            sandbox = host.create(metadata={"task": str(number)})
            sandbox.files.write("own", sandbox.sandbox_id)
            sandbox.pause()
        host.stop_agent()
        self.paused_ids = asyncio.run(multiply_paused(host.home, count))
        self.times = defaultdict(list, {"start of the agent": [timed(host.start_agent)[0]]})
        self.connection = http.client.HTTPConnection(urlsplit(host.url).netloc)

    def ask(self, name, method, path, body=None):
        def exchange():
            self.connection.request(method, path, body and json.dumps(body), {"X-API-Key": API_KEY})
            reply = self.connection.getresponse()
            return reply.status, reply.read()

        elapsed, (status, content) = timed(exchange)
        assert status < 300, content
        self.times[name].append(elapsed)
        return content

    def listed(self, name, query):
        return len(json.loads(self.ask(name, "GET", f"/v2/sandboxes?{query}")))

    def round(self, number):
        """The looks follow a create, so they meet whatever work that has set off."""
        sandbox_id = json.loads(self.ask("create", "POST", "/sandboxes", {"templateID": "base"}))["sandboxID"]
        for look in range(LOOKS):
            self.ask("get", "GET", f"/sandboxes/{self.paused_ids[(number * LOOKS + look) * 31 % len(self.paused_ids)]}")
            assert self.listed("list page", f"limit={FEW}") == FEW
            assert self.listed("list of the running", "state=running") == 1
            assert self.listed("list by metadata", f"metadata=task%3D{look % FEW}") == 1
            self.ask("metrics", "GET", "/metrics")
            time.sleep(0.02)
        self.ask("kill", "DELETE", f"/sandboxes/{sandbox_id}")
        self.host.spares()  # so that its work does not fall into the other side's turn

    def cpu_ms(self):
        return 1000 * sum(map(cpu_seconds, (self.host.agent_pid(), self.host.pid_of(self.host.block_server_unit))))

    def forget_paused(self):
        """Quicker than as many kills."""
        self.host.stop_agent()
        self.host.sql("DELETE FROM sandboxes WHERE record ->> 'paused'")
        self.host.start_agent()


def measure(host):
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=host.folder.parent)))
        other = undo.enter_context(local_host(folder, production=host.production, small_disk=False))
        other.resize_pool(host.pool)
        sides = many, few = Side(other, MANY), Side(host, FEW)
        undo.callback(many.forget_paused)
        os.sync()
        for side in sides:
            side.host.create().kill()  # fills the page cache
            undo.enter_context(closing(side.connection))
        cpu_before = [side.cpu_ms() for side in sides]
        for number in range(ROUNDS):
            for side in sides if number % 2 else reversed(sides):
                side.round(number)
        for side, before in zip(sides, cpu_before, strict=True):
            side.times["CPU of agent and block server, a round"].append((side.cpu_ms() - before) / ROUNDS)
        assert many.host.node()["sandboxPausedCount"] == MANY
    return [
        Row(
            f"scale: {name}, with {MANY:,} paused against {FEW}",
            median(times),
            median(few.times[name]),
            TARGET if name in TARGETED else None,
        )
        for name, times in many.times.items()
    ]
