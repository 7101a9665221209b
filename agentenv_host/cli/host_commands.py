"""Commands that set up and run this machine."""

import logging
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from agentenv_host.plugin.address import split_address
from agentenv_host.plugin.client import agent_address
from agentenv_host.plugin.commands import (
    call_agent,
    json_option,
    print_fields,
    print_json,
    print_result,
    print_table,
    say,
)

if TYPE_CHECKING:
    from agentenv_host.plugin.manager import PluginManager
    from agentenv_host.state.config import Config


def _load() -> tuple["Config", "PluginManager"]:
    from agentenv_host.plugin.manager import PluginManager
    from agentenv_host.state.config import load_config

    plugins = PluginManager()
    return load_config(plugins.settings()), plugins


@click.command()
@click.option("--with", "extras", multiple=True, metavar="NAME", help="Then run setup-NAME: code-interpreter, docker.")
@json_option
def setup(extras: tuple[str, ...], as_json: bool) -> None:
    """Build or fetch the guest kernel, the tools drive, the VMM and the base template.

    Does only what is missing or out of date, and needs no running agent.
    """
    import uvloop

    from agentenv_host.agent.providers import Survey
    from agentenv_host.agent.wiring import open_agent
    from agentenv_host.cli.extra_setup import find_commands, run_commands
    from agentenv_host.cli.log_handlers import start_logging
    from agentenv_host.cli.progress import steps
    from agentenv_host.cli.setup import Setup, is_up_to_date
    from agentenv_host.state.home import HomeInUseError

    commands = find_commands(extras) if extras else []
    config, plugins = _load()
    start_logging(logging.WARNING)

    async def run() -> None:
        with steps() as report:
            async with open_agent(config, plugins, set_up=report) as agent:
                await Setup(agent).run(report)

    try:
        uvloop.run(run())
    except HomeInUseError:
        sizes = [config.sandboxes.size(each.cpu_count, each.memory_mib) for each in config.templates.prepared_sizes]
        if not is_up_to_date(config.agent.home, Survey(config, plugins).guest.pick(), sizes):
            raise
    if commands:
        uvloop.run(run_commands(commands, config, plugins))
    print_result({"home": str(config.agent.home)}, f"{config.agent.home} is ready.", as_json=as_json)


@click.command()
@click.option("--listen", metavar="HOST:PORT", help="Instead of the setting agent.listen.")
def serve(listen: str | None) -> None:
    """Run the agent in the foreground. Sandboxes keep running when it stops. SIGHUP reloads its settings."""
    import uvloop

    from agentenv_host.cli import service
    from agentenv_host.cli.log_handlers import start_logging

    config, plugins = _load()
    address = listen or config.agent.listen
    try:
        split_address(address)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    start_logging(logging.INFO)
    uvloop.run(service.serve(config, plugins, address))


@click.command()
@click.option("--no-start", is_flag=True, help="Leave that to systemctl, or to the next boot.")
@json_option
def install(no_start: bool, as_json: bool) -> None:
    """Install the systemd units and the kernel's settings, and start or restart the agent."""
    from agentenv_host.cli import installation

    paths = installation.install(_load()[0].agent, Path(sys.argv[0]).resolve().parent, say, start=not no_start)
    print_result(list(map(str, paths)), "\n".join(f"Installed {path}" for path in paths), as_json=as_json)


@click.command()
@json_option
def uninstall(as_json: bool) -> None:
    """Stop the agent, and remove what `install` put in place. The home and the settings stay."""
    from agentenv_host.cli import installation
    from agentenv_host.plugin.config_file import load_agent_settings

    paths = installation.uninstall(load_agent_settings().home)
    text = "\n".join(f"Removed {path}" for path in paths) or "Nothing is installed."
    print_result(list(map(str, paths)), text, as_json=as_json)


@click.command()
@click.option(
    "--sandboxes", type=click.IntRange(1), metavar="N", help="Also check the host's limits for so many at once."
)
@click.option("--prove", is_flag=True, help="Check the running agent with real sandboxes, and print a report.")
@click.option("--only", multiple=True, metavar="GROUP", help="With --prove: just these checks, such as network.")
@click.option("--data-mib", type=click.IntRange(1, 64), help="With --prove: what a sandbox writes. 16 by default.")
@json_option
def doctor(sandboxes: int | None, prove: bool, only: tuple[str, ...], data_mib: int | None, as_json: bool) -> None:
    """Show what this host can run, what will be used, and the fix for each lack."""
    from agentenv_host.agent.providers import Survey
    from agentenv_host.cli import diagnosis
    from agentenv_host.plugin.proof import ProofRequest

    if (only or data_mib) and not prove:
        raise click.UsageError("--only and --data-mib need --prove")
    config, plugins = _load()
    findings = diagnosis.examine(config, plugins, sandboxes)
    if prove:
        passed = plugins.prove(Survey(config, plugins).host, ProofRequest(findings, only, data_mib or 16, as_json))
    else:
        diagnosis.show(findings, as_json=as_json)
        passed = diagnosis.is_healthy(findings)
    sys.exit(0 if passed else 1)


@click.command()
@json_option
def env(as_json: bool) -> None:
    """Print the variables that point the E2B SDKs and this command at the agent."""
    from agentenv_host.plugin.config_file import load_agent_settings

    (url, key), settings = agent_address(), load_agent_settings()
    # With TLS and a domain the SDKs make up every address themselves, as they do for E2B.
    names = () if settings.tls and settings.domain else ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")
    addresses = dict.fromkeys(names, url)
    variables = addresses | {
        "E2B_DOMAIN": settings.domain or f"localhost:{urlsplit(url).port or 80}",
        "E2B_API_KEY": key,
        # Each running command holds a connection, and the SDK's own limit is 200.
        "E2B_MAX_CONNECTIONS": "4096",
        "AGENTENV_URL": url,
        "AGENTENV_API_KEY": key,
    }
    exports = "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print_result(variables, exports, as_json=as_json)


@click.command("config")
@click.option("--check", is_flag=True, help="Print nothing but a mistake.")
@json_option
def show_config(check: bool, as_json: bool) -> None:
    """Check the settings, and print every one as an agent started now would have it."""
    from agentenv_host.agent.providers import Survey

    config, plugins = _load()
    Survey(config, plugins)  # only the plugins know the providers' names
    tables = {name: settings.model_dump(mode="json") for name, settings in config.tables.items()}
    tables["agent"]["api_key"] = tables["agent"]["api_key"] and "(hidden)"
    if not check:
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


@click.command()
@click.option("--undo", is_flag=True, help="Admit again. Paused sandboxes stay paused.")
@json_option
def drain(undo: bool, as_json: bool) -> None:
    """Stop admitting, and pause every sandbox. It lasts until it is undone or the host restarts."""
    node = call_agent("POST", "/nodes/self", {"status": "ready" if undo else "draining"})
    text = f"The host is {'ready' if undo else 'drained'}. Paused sandboxes: {node['sandboxPausedCount']}."
    print_result(node, text, as_json=as_json)


COMMANDS = (drain, setup, serve, install, uninstall, doctor, env, show_config, list_plugins)
