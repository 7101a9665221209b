"""The `agentenv` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

from typing import Any

import click

from agentenv_host.cli import guest_commands, host_commands, sandbox_commands, snapshot_commands, template_commands
from agentenv_host.cli.output import printable
from agentenv_host.plugin.errors import AgentenvError

PLUGIN_COMMANDS = "agentenv.commands"
"""The entry point group of click commands. It is not a hook, so that finding one loads no other plugin."""


class _Agentenv(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *_plugin_commands().names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or next((e.load() for e in _plugin_commands().select(name=cmd_name)), None)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AgentenvError as error:
            hint = f"\nHint: {printable(error.hint)}" if error.hint else ""
            raise click.ClickException(printable(error.message) + hint) from error


def _plugin_commands() -> Any:
    from importlib.metadata import entry_points

    return entry_points(group=PLUGIN_COMMANDS)


@click.group(cls=_Agentenv, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="agentenv-host")
def main() -> None:
    """Micro-VM sandboxes for agentic RL, behind the E2B API."""


for _module in (host_commands, sandbox_commands, guest_commands, snapshot_commands, template_commands):
    for _command in _module.COMMANDS:
        main.add_command(_command)
