"""Commands that act on this machine."""

import logging
import os
import shlex
import sys
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from agentenv_host.address import split_address
from agentenv_host.cli.client import agent_address
from agentenv_host.cli.output import json_option, print_fields, print_json, print_table

if TYPE_CHECKING:
    from agentenv_host.config import Config
    from agentenv_host.plugin.manager import PluginManager


def _load() -> tuple["Config", "PluginManager"]:
    from agentenv_host.config import load_config
    from agentenv_host.plugin.manager import PluginManager

    plugins = PluginManager()
    return load_config(plugins.settings()), plugins


def _log_to_stderr(level: int) -> None:
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(level=logging.WARNING, format=f"{stamp}%(levelname)s %(message)s")
    for package in ("agentenv_host", "agentenv_plugins"):
        logging.getLogger(package).setLevel(level)


@click.command()
def setup() -> None:
    """Build or fetch the guest kernel, the tools drive, the VMM and the base template.

    Does only what is missing or out of date, and needs no running agent.
    """
    import uvloop

    from agentenv_host.agent import open_agent
    from agentenv_host.cli.progress import steps
    from agentenv_host.home import HomeInUseError
    from agentenv_host.templates.setup import is_up_to_date, set_up

    config, plugins = _load()
    _log_to_stderr(logging.WARNING)

    async def run() -> None:
        with steps() as report:
            async with open_agent(config, plugins, set_up=report) as agent:
                await set_up(agent, report)

    try:
        uvloop.run(run())
    except HomeInUseError:
        if not is_up_to_date(config.agent.home):
            raise
    click.echo(f"{config.agent.home} is ready.")


@click.command()
@click.option("--listen", metavar="HOST:PORT", help="Instead of the setting agent.listen.")
def serve(listen: str | None) -> None:
    """Run the agent in the foreground. Sandboxes keep running when it stops."""
    import uvloop

    from agentenv_host.agent import open_agent
    from agentenv_host.api import server

    config, plugins = _load()
    address = listen or config.agent.listen
    try:
        split_address(address)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    _log_to_stderr(logging.INFO)

    async def run() -> None:
        async with open_agent(config, plugins) as agent:
            await server.serve(agent, address)

    uvloop.run(run())


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show what this host can run, what will be used, and the fix for each lack."""
    from agentenv_host.cli import diagnosis

    findings = diagnosis.examine(*_load())
    diagnosis.show(findings, as_json=as_json)
    sys.exit(0 if diagnosis.is_healthy(findings) else 1)


@click.command()
def env() -> None:
    """Print the variables that point the E2B SDKs and this command at the agent."""
    from agentenv_host.config import load_agent_settings

    (url, key), settings = agent_address(), load_agent_settings()
    # With TLS and a domain the SDKs make up every address themselves, as they do for E2B.
    addresses = {} if settings.tls and settings.domain else {"E2B_API_URL": url, "E2B_SANDBOX_URL": url}
    variables = addresses | {
        "E2B_DOMAIN": settings.domain or f"localhost:{urlsplit(url).port or 80}",
        "E2B_API_KEY": key,
        # Each running command holds a connection, and the SDK's own limit is 200.
        "E2B_MAX_CONNECTIONS": "4096",
        "AGENTENV_URL": url,
        "AGENTENV_API_KEY": key,
    }
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")


@click.command("config")
@json_option
def show_config(as_json: bool) -> None:
    """Check the settings, and print every one as an agent started now would have it."""
    tables = {settings.table: settings.model_dump(mode="json") for settings in _load()[0].tables()}
    tables["agent"]["api_key"] = tables["agent"]["api_key"] and "(hidden)"
    (print_json if as_json else print_fields)(tables)


@click.command("plugins")
@json_option
def list_plugins(as_json: bool) -> None:
    """List the installed plugins and their hooks. `doctor` shows which of their providers are used."""
    import dataclasses

    from agentenv_host.plugin.manager import PluginManager

    found = PluginManager().describe()
    if as_json:
        print_json([dataclasses.asdict(plugin) for plugin in found])
    else:
        print_table(["PLUGIN", "FROM", "HOOKS"], ([p.name, p.distribution, " ".join(p.hooks)] for p in found))


COMMANDS = (setup, serve, doctor, env, show_config, list_plugins)
