"""Runs on a host, and prints what the agent and its daemons hold. Arguments: each one's pid, the agent's first."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

ESTABLISHED = "01"


def clients_sockets():
    """Clients keep idle connections for as long as they like. Those to guests are in other namespaces."""
    rows = (line.split() for table in Path("/proc/1/net").glob("tcp*") for line in table.read_text().splitlines())
    return {f"socket:[{row[9]}]" for row in rows if row[3] == ESTABLISHED}


def connections_to_daemons():
    """The daemons' ends. The agent keeps as many as it has needed at once, up to a limit for each daemon."""
    table = Path("/proc", sys.argv[1], "net/unix").read_text()
    ends = {f"socket:[{inode}]" for inode in re.findall(r" 03 +(\d+) \S+/(?:blockd|netd)/socket", table)}
    assert len(ends) <= 2 * 64
    return ends


def describe(process, ignored):
    targets = []
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(descriptor))
    return {
        "descriptors": sum(target not in ignored for target in targets),
        "mappings": (process / "maps").read_bytes().count(b"\n"),
        "memory_kib": sum(map(int, re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", (process / "status").read_text()))),
    }


kept = connections_to_daemons()
held = [describe(Path("/proc", pid), clients_sockets() | kept) for pid in sys.argv[1:]]
held[0]["descriptors"] -= len(kept)
print(json.dumps(held))
