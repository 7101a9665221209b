"""Drives `bare_on_host.py`, the baseline of the lifecycle's benchmarks."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

from agentenv_host.snapshots.gc import REST_S

# When it ends, for whatever reason, the order under way is answered with its log.
_START = """
mkdir "$1"; cd "$1"; mkfifo orders replies
(unshare --mount --net --pid --fork --mount-proc python3 -c "$2" || true; cat log >replies) >log 2>&1 &
"""


class Bare:
    def __init__(self, host, folder):
        self._host, self._folder = host, folder

    def load(self, sandbox):
        """From now on, restore what this sandbox was created from or is paused as."""
        self.order("load", sandbox.sandbox_id)

    def order(self, *words):
        settle(self._host)
        reply = self.exchange(words)
        try:
            return json.loads(reply)
        except ValueError:
            raise AssertionError(f"the bare VMM failed:\n{reply}") from None

    def exchange(self, words):
        return self._host.sh('cd "$1"; printf %s "$2" >orders; cat replies', self._folder, json.dumps(words))


@contextmanager
def bare_vmm(host):
    """Has the snapshot of `base` loaded."""
    folder = host.home / "bare"
    host.sh(_START, folder, Path(__file__).with_name("bare_on_host.py").read_text())
    bare = Bare(host, folder)
    with host.create() as sandbox:
        bare.load(sandbox)
    yield bare
    bare.exchange([])
    host.run("rm", "-r", folder)


def settle(host):
    """Neither side is timed while the agent refills its pool or clears a slot."""
    host.spares()
    if host.emulated_twice:
        time.sleep(1.5 * REST_S)  # the collector's pass would take the lab's one processor
