"""Clients that share a few sandboxes and snapshots, so that their calls race, and pick each call at random."""

import threading
import time
from collections import Counter
from dataclasses import dataclass

RUNNING, PAUSED, UNSURE = "running", "paused", "unsure"
WEIGHTS = {
    RUNNING: {"append": 14, "pause": 7, "fork": 2, "snapshot": 1.5, "kill": 1.5, "describe": 0.5},
    PAUSED: {"resume": 6, "wait_until_stored": 0.5, "append": 0.3, "kill": 0.5},
    UNSURE: {"describe": 1},
    None: {"create": 3, "list": 1, "delete": 1},
}
"""Of the next call, by what the clients believe of the sandbox that they have picked, if any."""
CALLS_PER_SANDBOX = 2
BACK_OFF_S = 1


@dataclass
class Belief:
    nodes: list
    """Those that can restore its memory."""
    state: str = RUNNING
    calls: int = 0
    left_until: float = 0


class Workload:
    def __init__(self, client, nodes, templates, most_sandboxes):
        """`templates` has, for each snapshot with the guest's program in it, the nodes that can restore it."""
        self._client, self._nodes, self._templates, self._most = client, nodes, templates, most_sandboxes
        self._sandboxes, self._snapshots, self._seen = {}, {}, set()
        self.nodes_for = dict(templates)
        """Of every snapshot that there has been."""
        self._calls_via = Counter()
        self._lock = threading.Lock()

    def step(self, random):
        """It prefers nodes with few calls under way, as a balancer would, or a frozen one would hold all clients."""
        with self._lock:
            via = min(self._nodes, key=lambda node: self._calls_via[node.id] + 2 * random.random())
            sandbox, belief = random.choice([*self._available(), *[(None, Belief([], None))] * 2])
            (action,) = random.choices(*zip(*WEIGHTS[belief.state].items(), strict=True))
            belief.calls += 1
            self._calls_via[via.id] += 1
        call = getattr(self, f"_{action}")(random, via, sandbox, belief)
        with self._lock:
            belief.calls -= 1
            self._calls_via[via.id] -= 1
            if call and call.ending:
                self._sandboxes.pop(sandbox, None)
        if call and not call.succeeded:
            belief.left_until = time.monotonic() + 2 * BACK_OFF_S
        time.sleep(0.05 if not call else 0 if call.succeeded else BACK_OFF_S)

    def _available(self):
        return [
            (sandbox, belief)
            for sandbox, belief in self._sandboxes.items()
            if belief.calls < CALLS_PER_SANDBOX and belief.left_until < time.monotonic()
        ]

    def _has_room(self):
        return len(self._sandboxes) < self._most

    def _add(self, sandboxes, nodes, state=RUNNING):
        with self._lock:
            self._sandboxes |= {each: Belief(nodes, state) for each in sandboxes if each not in self._seen}
            self._seen.update(sandboxes)

    def _create(self, random, via, *_):
        if not self._has_room():
            return None
        nodes = random.choice(list(self._templates.values()))  # or the quicker stack's snapshots would crowd it out
        with self._lock:
            snapshots = self._templates | self._snapshots
        snapshot = random.choice([name for name in snapshots if snapshots[name] == nodes])
        call = self._client.create(via, snapshot, random.choice([*nodes, *[None] * (nodes == self._nodes)]))
        self._add(call.made, nodes)
        return call

    def _list(self, random, via, *_):
        """It finds what was made by calls whose replies were lost."""
        call = self._client.list(via)
        self._add(call.listed, [], UNSURE)
        return call

    def _delete(self, random, via, *_):
        with self._lock:
            if len(self._snapshots) < 2:
                return None
            del self._snapshots[snapshot := random.choice(list(self._snapshots))]
        return self._client.delete(via, snapshot)

    def _append(self, random, via, sandbox, belief):
        call = self._client.append(via, sandbox)
        if not call.succeeded:
            belief.state = UNSURE
        return call

    def _describe(self, random, via, sandbox, belief, *, wait=False):
        call = self._client.describe(via, sandbox, wait=wait)
        belief.state = call.state or UNSURE
        return call

    def _wait_until_stored(self, *arguments):
        return self._describe(*arguments, wait=True)

    def _pause(self, random, via, sandbox, belief):
        call = self._client.pause(via, sandbox)
        belief.state = PAUSED if call.succeeded else UNSURE
        if call.succeeded and random.random() < 0.6:
            belief.left_until = time.monotonic() + random.uniform(1, 20)  # so that faults find some that are stored
            return self._wait_until_stored(random, via, sandbox, belief)
        return call

    def _resume(self, random, via, sandbox, belief):
        """Often on the node that is asked, which is the only way to move one that a node without etcd wants."""
        on = random.choice([None, *belief.nodes, *[via] * 2 * (via in belief.nodes)])
        call = self._client.resume(via, sandbox, on)
        belief.state = RUNNING if call.succeeded else PAUSED if call.status == 503 else UNSURE
        return self._append(random, via, sandbox, belief) if call.succeeded else call

    def _fork(self, random, via, sandbox, belief):
        if not self._has_room():
            return None
        call = self._client.fork(via, sandbox, random.randint(1, 2))
        self._add(call.made, belief.nodes)
        return call

    def _snapshot(self, random, via, sandbox, belief):
        if len(self._snapshots) >= 4 or not belief.nodes:
            return None
        call = self._client.snapshot(via, sandbox)
        with self._lock:
            self._snapshots |= dict.fromkeys(call.made, belief.nodes)
            self.nodes_for |= self._snapshots
        return call

    def _kill(self, random, via, sandbox, belief):
        call = self._client.kill(via, sandbox)
        belief.state = UNSURE  # so that the next call asks some node how it ended
        return call
