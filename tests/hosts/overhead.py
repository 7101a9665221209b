"""Counts what the agent and its daemons do on a host: commits, connections, mounts, devices and processes."""

import re
from contextlib import contextmanager

from agentenv_host.plugin.runtime import tag_of

# SQLite counts transactions in the header of its log's index.
_COMMITS = 'od -An -tu4 -j8 -N4 "$1/state.db-shm"'
_TRACE = """
    cd "$1"; shift
    calls=connect,mount,umount2,unshare,io_uring_setup,execve
    strace -f -b execve -e trace=$calls -o calls "${@/#/-p}" >/dev/null 2>attached &
    echo $!
    until [ "$(grep -c attached attached)" -ge $# ]; do kill -0 $!; sleep 0.05; done 2>/dev/null
"""
_STOP = 'kill -INT "$2"; while [ -e "/proc/$2/fd/1" ]; do sleep 0.05; done; cat "$1/calls"; rm -r "$1"'
_PATTERNS = {
    "connections to a daemon": r'connect\(.*sun_path="[^"]*/(blockd|netd)/socket',
    "mounts": r"u?mount2?\(",
    "network namespaces": r"unshare\(CLONE_NEWNET",
    "ublk commands": r"io_uring_setup\(",  # each has a ring of its own
}


def daemons_of(host):
    """Their pids, by name."""
    network_daemon = f"agentenv-netd-{tag_of(host.home)}"
    pids = host.agent_pid(), host.pid_of(host.block_server_unit), host.pid_of(network_daemon)
    return dict(zip(("agent", "block server", "network daemon"), pids, strict=True))


@contextmanager
def counted(host):
    """Yields the counts of the block, which are filled in as it ends. A VMM's own private mounts are not among them."""
    counts, folder = {}, host.run("mktemp", "-d").strip()
    tracer = host.sh(_TRACE, folder, *daemons_of(host).values()).strip()
    try:
        before = int(host.sh(_COMMITS, host.home))
        yield counts
        counts["database commits"] = int(host.sh(_COMMITS, host.home)) - before
    finally:
        calls = [line.split(maxsplit=1) for line in host.sh(_STOP, folder, tracer).splitlines()]
    children = {pid for pid, call in calls if call.startswith("execve(")}
    counts["processes"] = len(children)
    for kind, pattern in _PATTERNS.items():
        counts[kind] = sum(1 for pid, call in calls if pid not in children and re.match(pattern, call))
