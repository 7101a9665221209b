"""The arguments that name sandboxes, with shell completion."""

import click

from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.cli.client import Client


def complete_id(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    try:
        return [item["sandboxID"] for item in Client().list_all("/v2/sandboxes") if item["sandboxID"].startswith(start)]
    except AgentenvError:
        return []  # an error would land in the middle of the line being typed


id_argument = click.argument("sandbox_id", metavar="ID", shell_complete=complete_id)
ids_argument = click.argument("sandbox_ids", metavar="ID...", nargs=-1, required=True, shell_complete=complete_id)
