"""The descriptors, mappings and memory of the agent and its daemons."""

import json
from pathlib import Path

from agentenv_host.plugin.runtime import tag_of

_SCRIPT = Path(__file__).with_name("footprint_on_host.py").read_text()


def footprints(host):
    """Some sandbox must have run, so that both daemons exist."""
    pids = {
        "agent": host.agent_pid(),
        "block server": host.pid_of(host.block_server_unit),
        "network daemon": host.pid_of(f"agentenv-netd-{tag_of(host.home)}"),
    }
    return dict(zip(pids, json.loads(host.run("python3", "-IS", "-c", _SCRIPT, *pids.values())), strict=True))
