"""The things that a command acts on: sandboxes by their ids, and several of anything at once."""

import sys
from collections.abc import Callable, Sequence

import click

from agentenv_host.cli.client import Client
from agentenv_host.cli.output import print_result, say
from agentenv_host.plugin.errors import AgentenvError


def complete_id(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    try:
        return [item["sandboxID"] for item in Client().list_all("/v2/sandboxes") if item["sandboxID"].startswith(start)]
    except AgentenvError:
        return []  # an error would land in the middle of the line being typed


id_argument = click.argument("sandbox_id", metavar="ID", shell_complete=complete_id)
ids_argument = click.argument("sandbox_ids", metavar="ID...", nargs=-1, required=True, shell_complete=complete_id)


def for_each(targets: Sequence[str], action: Callable[[str], object], *, as_json: bool) -> None:
    """One failure does not keep the rest from being tried."""
    outcomes = []
    for target in targets:
        try:
            action(target)
        except AgentenvError as error:
            say(f"Error: {error}")
            outcomes.append({"target": target, "error": str(error)})
        else:
            outcomes.append({"target": target})
    print_result(outcomes, as_json=as_json)
    if any("error" in outcome for outcome in outcomes):
        sys.exit(1)
