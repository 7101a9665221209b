"""The `agentenv` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import functools
import os
from typing import Any

import click

from agentenv_host.cli import host_commands
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.text import printable

PLUGIN_COMMANDS = "agentenv.commands"
"""The entry point group of click commands. It is not a hook, so that finding one loads no other plugin."""


class _Agentenv(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *_plugin_commands().names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        entries = _plugin_commands().select(name=cmd_name)
        ours_first = sorted(entries, key=lambda entry: not entry.module.startswith("agentenv_plugins."))
        return _load(ours_first[0]) if ours_first else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("AGENTENV_DEBUG"):
                raise
            if not isinstance(known := error, AgentenvError):
                known = AgentenvError(f"{type(error).__name__}: {error}", hint="set AGENTENV_DEBUG=1 for a traceback")
            hint = f"\nHint: {printable(known.hint)}" if known.hint else ""
            raise click.ClickException(printable(known.message) + hint) from error


@functools.cache
def _plugin_commands() -> Any:
    from importlib.metadata import entry_points

    return entry_points(group=PLUGIN_COMMANDS)


def _load(entry: Any) -> click.Command:
    """A broken plugin's command fails when it is run, and leaves --help working."""
    try:
        command: click.Command = entry.load()
    except Exception as error:
        failure = error

        def fail(arguments: object) -> None:
            raise AgentenvError(f"cannot load {entry.value}: {type(failure).__name__}: {failure}") from failure

        command = click.Command(entry.name, {"ignore_unknown_options": True}, fail, help="Its plugin does not load.")
        command.params.append(click.Argument(["arguments"], nargs=-1))
    return command


@click.group(cls=_Agentenv, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="agentenv-host")
def main() -> None:
    """Micro-VM sandboxes for agentic RL, behind the E2B API."""


for _command in host_commands.COMMANDS:
    main.add_command(_command)
