"""A long, seeded mix of operations gives right answers throughout, and leaves the host as it found it."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import pytest
from e2b import Sandbox

from tests.hosts.files import allocated_bytes, files_below
from tests.hosts.footprint import footprints
from tests.hosts.proxy_workers import start_all_workers
from tests.scenarios.shell import at_once, run

CLIENTS = 2
MOST_SANDBOXES = MOST_SNAPSHOTS = 3
MARKED_PATHS = "/dev/shm/mark", "/home/user/mark"
ALLOWED_GROWTH_KIB = {"memory": 12 << 10, "database and logs": 8 << 10}
"""The agent keeps recent events and endings, and a heap keeps some of what was freed."""


@dataclass(eq=False)
class Known:
    sandbox: Sandbox
    mark: str
    """What it holds, in memory and on disk."""
    paused: bool = False


class Client:
    """Has sandboxes and snapshots of its own, so that its walk depends on nothing but its seed."""

    def __init__(self, host, seed):
        self.host, self.rng = host, random.Random(seed)
        self.sandboxes, self.snapshots = [], {}
        self.done = Counter()

    def walk(self, steps):
        """Each kind of operation comes first once."""
        for _ in range(steps):
            choices = self.choices()
            untried = [choice for choice in choices if not self.done[choice[0].__name__]]
            operation, targets, _ = (untried or self.rng.choices(choices, [weight for *_, weight in choices]))[0]
            operation(self.rng.choice(targets))
            self.done[operation.__name__] += 1

    def choices(self):
        """What can be done now, to what, and how likely it is."""
        running, paused = ([each for each in self.sandboxes if each.paused == state] for state in (False, True))
        has_room = len(self.sandboxes) < MOST_SANDBOXES
        table = (
            (self.create, ["base", *self.snapshots] if has_room else [], 4),
            (self.write, running, 3),
            (self.command, running, 3),
            (self.snapshot, self.sandboxes if len(self.snapshots) < MOST_SNAPSHOTS else [], 2),
            (self.pause, running, 2),
            (self.resume, paused, 3),
            (self.fork, self.sandboxes if has_room else [], 3),
            (self.roll_back, self.sandboxes if self.snapshots else [], 2),
            (self.read, running, 2),
            (self.set_network, self.sandboxes, 1),
            (self.delete_snapshot, list(self.snapshots), 1),
            (self.kill, self.sandboxes, 2),
        )
        return [row for row in table if row[1]]

    def create(self, template):
        self.sandboxes.append(known := Known(self.host.create(template), self.snapshots.get(template)))
        (self.command if known.mark else self.write)(known)

    def write(self, known):
        known.mark = self.rng.randbytes(self.rng.choice([8, 32 << 10])).hex()
        known.sandbox.files.write_files([{"path": path, "data": known.mark} for path in MARKED_PATHS])

    def command(self, known):
        assert run(known.sandbox, f"cat {' '.join(MARKED_PATHS)}") == known.mark * len(MARKED_PATHS)

    def read(self, known):
        assert known.sandbox.files.read(self.rng.choice(MARKED_PATHS)) == known.mark

    def snapshot(self, known):
        self.snapshots[known.sandbox.create_snapshot().snapshot_id] = known.mark

    def pause(self, known):
        known.sandbox.pause()
        known.paused = True

    def resume(self, known):
        known.sandbox.connect(timeout=3600)
        known.paused = False

    def fork(self, known):
        (child,) = known.sandbox.fork(count=1, timeout=3600)
        assert isinstance(child, Sandbox), child
        self.sandboxes.append(Known(child, known.mark))

    def roll_back(self, known):
        name, known.mark = self.rng.choice(list(self.snapshots.items()))
        self.call("POST", known, "rollback", {"snapshotID": name})

    def set_network(self, known):
        self.call("PUT", known, "network", {"allow_internet_access": self.rng.random() < 0.5})

    def delete_snapshot(self, name):
        self.host.api("DELETE", f"/templates/{name}").raise_for_status()
        del self.snapshots[name]

    def kill(self, known):
        assert known.sandbox.kill()
        self.sandboxes.remove(known)

    def call(self, method, known, action, body):
        reply = self.host.api(method, f"/sandboxes/{known.sandbox.sandbox_id}/{action}", body)
        assert reply.is_success, reply.text


def soak(host, baseline, seeds, steps):
    """Ends with nothing on the host but what all sandboxes share. Devices are in the census."""
    clients = [Client(host, seed) for seed in seeds]
    at_once(lambda client: client.walk(steps), clients)
    host.clear()
    host.create().kill()  # a long walk pushes the template's memory image out of the idle ones that are kept
    host.clear()
    baseline.wait_for_return()
    return sum((client.done for client in clients), Counter())


def usage(host):
    figures = {f"{who} {what}": value for who, held in footprints(host).items() for what, value in held.items()}
    stored = {"disk": 0, "database and logs": 0, "tmpfs": allocated_bytes(host, host.runtime) >> 10}
    for path, status in files_below(host, host.home).items():
        may_grow = path.relative_to(host.home).parts[0].startswith(("state.db", "logs"))
        stored["database and logs" if may_grow else "disk"] += status.allocated >> 10
    return figures | stored


@pytest.mark.full_in_lab
def test_a_soak_ends_with_descriptors_memory_devices_and_disk_as_at_its_start(host, baseline, amount, record_property):
    def excess():
        growth = {name: value - start[name] for name, value in end.items() if "mappings" not in name}
        allowed = {name: next((kib for kind, kib in ALLOWED_GROWTH_KIB.items() if kind in name), 0) for name in growth}
        return {name: value for name, value in growth.items() if value > allowed[name]}

    def has_returned():
        """The reading is kept, since another might catch a descriptor that is open for only a moment."""
        end.update(usage(host))
        return not excess()

    with host.create() as first:
        start_all_workers(host, first)
    soak(host, baseline, ["warm-up"], 12)  # the first of each operation imports code and starts threads
    start, end, count = usage(host), {}, amount(40, 1000, lab=(24, 24))
    done = soak(host, baseline, range(CLIENTS), count // CLIENTS)
    assert (done.total(), len(done)) == (count, 12)
    with suppress(AssertionError):  # the next assertion says more
        host.wait(has_returned, 10)
    record_property("operations", dict(done))
    record_property("start and end", {name: (start[name], value) for name, value in end.items()})
    assert (end.keys(), excess()) == (start.keys(), {})
