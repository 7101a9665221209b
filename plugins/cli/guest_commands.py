"""Commands that reach into a sandbox."""

import os
import sys
from typing import Any

import click

from agentenv_host.plugin.client import RefusedError, path_of
from agentenv_host.plugin.create_options import create_body, create_options
from agentenv_host.plugin.errors import InvalidError
from agentenv_plugins.cli.attachment import run_attached
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.guest import Guest
from agentenv_plugins.cli.targets import id_argument

_user_option = click.option("-u", "--user", help="Instead of the template's user.")
_workdir_option = click.option("-w", "--workdir", help="Instead of the template's folder or the user's home.")
_command_argument = click.argument("command", nargs=-1, required=True)
_OPTIONS_COME_FIRST = {"allow_interspersed_args": False}


def _argv(command: tuple[str, ...]) -> tuple[str, ...]:
    return command[1:] if command[0] == "--" and len(command) > 1 else command


@click.command("exec", context_settings=_OPTIONS_COME_FIRST)
@_user_option
@_workdir_option
@id_argument
@_command_argument
def exec_(user: str | None, workdir: str | None, sandbox_id: str, command: tuple[str, ...]) -> None:
    """Run a command in a sandbox, with no shell. It gets this one's input, and gives it its exit status."""
    sys.exit(run_attached(Guest.by_prefix(sandbox_id, user), _argv(command), workdir))


@click.command(context_settings=_OPTIONS_COME_FIRST)
@_user_option
@_workdir_option
@click.option("--timeout", type=int, default=3600, show_default=True, metavar="SECONDS", help="How long it may run.")
@create_options
@click.argument("template")
@_command_argument
def run(
    user: str | None, workdir: str | None, timeout: int, template: str, command: tuple[str, ...], **options: Any
) -> None:
    """Like exec, in a new sandbox that is killed afterwards."""
    client = Client()
    sandbox = client.call("POST", "/v2/sandboxes", create_body(template, timeout, options))
    try:
        sys.exit(run_attached(Guest(client, sandbox, user), _argv(command), workdir))
    finally:
        try:
            client.call("DELETE", path_of("sandboxes", sandbox["sandboxID"]))
        except RefusedError as error:
            if error.status != 404:  # it has timed out
                raise


@click.command()
@_user_option
@_workdir_option
@id_argument
def shell(user: str | None, workdir: str | None, sandbox_id: str) -> None:
    """Open a login shell in a sandbox, on this terminal."""
    if not os.isatty(0):
        raise InvalidError("the input is not a terminal", hint="to run a script, use: agentenv exec ID bash -l")
    sys.exit(run_attached(Guest.by_prefix(sandbox_id, user), ("/bin/bash", "-i", "-l"), workdir, terminal=True))


@click.command()
@_user_option
@click.option(
    "--max-mib", type=click.IntRange(1), help="The most to take from a sandbox. For a folder, 16384 by default."
)
@click.argument("source")
@click.argument("target")
def cp(user: str | None, max_mib: int | None, source: str, target: str) -> None:
    """Copy a file or folder into or out of a sandbox, as docker cp does.

    Write a path in there as ID:PATH; a local one with a colon as ./PATH. For a folder's content alone, write FOLDER/.
    """
    from agentenv_plugins.cli.copying import copy_in, copy_out

    match _split(source), _split(target):
        case (None, local), (str(prefix), remote):
            copy_in(local, Guest.by_prefix(prefix, user), remote)
        case (str(prefix), remote), (None, local):
            copy_out(Guest.by_prefix(prefix, user), remote, local, max_mib)
        case _:
            raise click.UsageError("one of SOURCE and TARGET must be ID:PATH, and the other a local path")


def _split(argument: str) -> tuple[str | None, str]:
    prefix, colon, path = argument.partition(":")
    return (prefix, path) if colon and prefix.isalnum() else (None, argument)
