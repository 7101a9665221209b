"""`agentenv nodes`."""

from typing import Any

import click

from agentenv_host.plugin.commands import call_agent, json_option, print_json, print_table


@click.command()
@json_option
def nodes(as_json: bool) -> None:
    """List the hosts of the cluster, or this one alone."""
    found = call_agent("GET", "/nodes")
    if as_json:
        print_json(found)
    else:
        print_table(["NODE", "STATUS", "URL", "RUNNING", "PAUSED", "FREE MIB"], map(_row, found))


def _row(node: dict[str, Any]) -> list[object]:
    counts = [node.get(key, "-") for key in ("url", "sandboxCount", "sandboxPausedCount")]
    return [node["id"], node["status"], *counts, node["memory"]["freeBytes"] >> 20 if "memory" in node else "-"]
