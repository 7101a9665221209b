"""One agent with 10 pulled templates on record, then with 100,000, and then with 10 again."""

from collections import defaultdict
from pathlib import Path
from statistics import median

import httpx

from benchmarks.bare import settle
from benchmarks.rows import Row, timed
from tests.hosts import pulled_on_host
from tests.hosts.host import API_KEY

FEW, MANY = 10, 100_000
AT_ONCE = 5000
"""Few enough for the lab to write within the timeout of a command."""
STARTS, CREATES, LOOKS = 3, 4, 10
TARGET = 1.2
MEMORY = "memory of the agent"


def _add_templates(host, start, stop):
    script = Path(pulled_on_host.__file__).read_text()
    for first in range(start, stop, AT_ONCE):
        host.run("python3", "-IS", "-c", script, host.home, first, min(first + AT_ONCE, stop))


def _sample(host, figures):
    """The agent is stopped before and after. The looks follow a create, so they meet the work that it sets off."""

    def ask(name, method, path, body=None):
        elapsed, reply = timed(lambda: client.request(method, path, json=body))
        figures[name].append(elapsed)
        return reply.raise_for_status().json()

    host.run("sync")
    options = {"base_url": host.url, "headers": {"X-API-Key": API_KEY}, "timeout": 120 * host.scale}
    for _ in range(STARTS):
        figures["start of the agent"].append(timed(host.start_agent)[0])
        host.create().kill()  # fills the page cache and the pool
        with httpx.Client(trust_env=False, **options) as client:
            for _ in range(CREATES):
                settle(host)
                sandbox_id = ask("create", "POST", "/sandboxes", {"templateID": "base"})["sandboxID"]
                for _ in range(LOOKS):
                    assert len(ask("list page", "GET", f"/v2/templates?limit={FEW}")) == FEW
                client.delete(f"/sandboxes/{sandbox_id}").raise_for_status()
        resident_kib = host.run("awk", "/^VmRSS:/ {print $2}", f"/proc/{host.agent_pid()}/status")
        figures[MEMORY].append(int(resident_kib) / 1024)
        host.empty_pool()
        host.stop_agent()


def measure(host):
    few, many, database = defaultdict(list), defaultdict(list), host.home / "state.db"
    host.empty_pool()
    host.stop_agent()
    _add_templates(host, 0, FEW)
    _sample(host, few)
    host.sql("VACUUM INTO ?", f"{database}.few")
    try:
        _add_templates(host, FEW, MANY)
        _sample(host, many)
        assert host.sql("SELECT count(*) FROM templates JOIN cached_snapshots ON key = source") == [[MANY]]
    finally:
        host.stop_agent()
        host.sh('rm -f "$1-wal" "$1-shm"; chmod 600 "$1.few"; mv "$1.few" "$1"', database)
        host.start_agent()
    host.api("POST", "/nodes/self/gc").raise_for_status()  # deletes their files
    host.stop_agent()
    _sample(host, few)
    host.start_agent()
    return [
        Row(
            f"catalog: {name}, with {MANY:,} templates against {FEW}",
            median(many[name]),
            median(few[name]),
            TARGET,
            "MiB" if name == MEMORY else "ms",
        )
        for name in ("create", "list page", "start of the agent", MEMORY)
    ]
