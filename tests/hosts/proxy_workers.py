"""The proxy's workers on a host."""

from contextlib import ExitStack

import httpx

from agentenv_host.plugin import envd
from agentenv_plugins.proxy.settings import MOST_WORKERS_BY_DEFAULT
from tests.hosts.keeper import guest_request


def worker_pids(host):
    return [int(pid) for pid in host.execute(["pgrep", "-f", f"proxy[.]worker {host.runtime}/"]).stdout.split()]


def start_all_workers(host, sandbox):
    """Returns their pids. Another starts whenever a connection finds that each has one."""
    most = min(int(host.run("getconf", "_NPROCESSORS_ONLN")), MOST_WORKERS_BY_DEFAULT)
    options = guest_request(host, sandbox.sandbox_id, envd.PORT)
    with ExitStack() as connections:
        for _ in range(most):
            connections.enter_context(httpx.Client(**options)).get(f"{host.url}/health").raise_for_status()
    return host.wait(lambda: len(pids := worker_pids(host)) == most and pids, what="earlier agents' workers exit")
