"""`agentenv group`."""

from collections.abc import Mapping
from typing import Any

import click

from agentenv_host.plugin.commands import call_agent, json_option, pairs_option, print_json, print_table, say
from agentenv_host.plugin.errors import AgentenvError, NotFoundError

_metadata_option = pairs_option("-m", "--metadata", help="Those with this metadata. If repeated, with all of it.")


@click.group()
def group() -> None:
    """Pause, resume or kill all sandboxes that have some metadata."""


@group.command()
@_metadata_option
@click.option("--disk-only", is_flag=True, help="Drop the memory. They reboot when they are resumed.")
@json_option
def pause(metadata: dict[str, str], disk_only: bool, as_json: bool) -> None:
    """Save them and stop their VMs."""
    _act("pause", metadata, {"memory": not disk_only}, as_json=as_json)


@group.command()
@_metadata_option
@click.option("--timeout", type=int, default=300, show_default=True, metavar="SECONDS", help="How long they may run.")
@json_option
def resume(metadata: dict[str, str], timeout: int, as_json: bool) -> None:
    """Let the paused ones run again."""
    _act("resume", metadata, {"timeout": timeout}, as_json=as_json)


@group.command()
@_metadata_option
@json_option
def kill(metadata: dict[str, str], as_json: bool) -> None:
    """End them, running or paused, and delete their state."""
    _act("kill", metadata, {}, as_json=as_json)


def _act(action: str, metadata: Mapping[str, str], options: Mapping[str, object], *, as_json: bool) -> None:
    if not metadata:
        raise click.UsageError("give --metadata at least once")
    report = call_agent("POST", f"/groups/{action}", {"metadata": metadata, **options})
    sandboxes, unanswered = report["sandboxes"], report["unansweredNodes"]
    if as_json:
        print_json(report)
    elif sandboxes:
        print_table(["ID", "OUTCOME", "ERROR"], map(_row, sandboxes))
    for node in unanswered:
        say(f"Error: the sandboxes of node {node['nodeID']} were left out: {node['error']['message']}")
    if not report["complete"]:
        failed = sum("error" in each for each in sandboxes)
        nodes = f", and {len(unanswered)} of the nodes did not answer" if unanswered else ""
        raise AgentenvError(f"{failed} of {len(sandboxes)} sandboxes failed{nodes}", hint="it is safe to repeat this")
    if not sandboxes:  # which is taken for a typo, as by `agentenv kill`
        raise NotFoundError("no sandbox has the metadata " + " ".join(map("=".join, metadata.items())))


def _row(outcome: Mapping[str, Any]) -> list[object]:
    return [outcome["sandboxID"], outcome["outcome"], outcome["error"]["message"] if "error" in outcome else "-"]
