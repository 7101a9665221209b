"""`agentenv nodes`."""

from typing import Any

import click

from agentenv_host.plugin.client import path_of
from agentenv_host.plugin.commands import call_agent, json_option, print_json, print_result, print_table, say


@click.group(invoke_without_command=True)
@json_option
def nodes(as_json: bool) -> None:
    """List the hosts of the cluster, or this one alone."""
    if subcommand := click.get_current_context().invoked_subcommand:
        if as_json:
            raise click.UsageError(f"put --json after {subcommand}")
        return
    found = call_agent("GET", "/nodes")
    if as_json:
        print_json(found)
    else:
        print_table(["NODE", "STATUS", "URL", "RUNNING", "PAUSED", "FREE MIB"], map(_row, found))


@nodes.command()
@click.argument("node_id")
@json_option
def rm(node_id: str, as_json: bool) -> None:
    """Remove a node that is gone for good.

    Its sandboxes that were not stored end. The node that serves this takes over all that it had stored.
    """
    done = call_agent("DELETE", path_of("nodes", node_id))
    text = "{movedSandboxes} sandboxes moved, {endedSandboxes} ended, {freedPins} pins freed".format(**done)
    print_result(done, text, as_json=as_json)
    for reference in done["unstoredTemplates"]:
        say(f"{reference} is not in the store: delete it, unless another node is still to upload it")


def _row(node: dict[str, Any]) -> list[object]:
    counts = [node.get(key, "-") for key in ("url", "sandboxCount", "sandboxPausedCount")]
    return [node["id"], node["status"], *counts, node["memory"]["freeBytes"] >> 20 if "memory" in node else "-"]
