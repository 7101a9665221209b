"""The `agentenv` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

from typing import Any

import click

from agentenv_host.cli import host_commands, sandbox_commands, snapshot_commands
from agentenv_host.cli.output import printable
from agentenv_host.plugin.errors import AgentenvError


class _Agentenv(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AgentenvError as error:
            hint = f"\nHint: {printable(error.hint)}" if error.hint else ""
            raise click.ClickException(printable(error.message) + hint) from error


@click.group(cls=_Agentenv, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="agentenv-host")
def main() -> None:
    """Micro-VM sandboxes for agentic RL, behind the E2B API."""


for _command in (*host_commands.COMMANDS, *sandbox_commands.COMMANDS, *snapshot_commands.COMMANDS):
    main.add_command(_command)
