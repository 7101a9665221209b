"""The descriptors, mappings and memory of the agent and its daemons."""

import json
from pathlib import Path

from tests.hosts.overhead import daemons_of

_SCRIPT = Path(__file__).with_name("footprint_on_host.py").read_text()


def footprints(host):
    """Some sandbox must have run, so that both daemons exist."""
    pids = daemons_of(host)
    return dict(zip(pids, json.loads(host.run("python3", "-IS", "-c", _SCRIPT, *pids.values())), strict=True))
