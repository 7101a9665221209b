"""`agentenv setup --with NAME`, which runs a plugin's command `setup-NAME`. Those are clients of an agent."""

import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, redirect_stdout, suppress
from functools import partial

import click

from agentenv_host.agent.wiring import open_agent
from agentenv_host.api.server import Credentials, listening
from agentenv_host.plugin.address import local_url
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.state.config import Config
from agentenv_host.state.home import HomeInUseError

PREFIX = "setup-"


def find_commands(names: Sequence[str]) -> list[click.Command]:
    root = click.get_current_context().find_root()
    assert isinstance(root.command, click.Group)
    known = [name.removeprefix(PREFIX) for name in root.command.list_commands(root) if name.startswith(PREFIX)]
    if unknown := [name for name in names if name not in known]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint="--with")
    return [command for name in dict.fromkeys(names) if (command := root.command.get_command(root, PREFIX + name))]


async def run_commands(commands: Sequence[click.Command], config: Config, plugins: PluginManager) -> None:
    """If no agent is running, this process is one meanwhile."""
    async with AsyncExitStack() as stack:
        with suppress(HomeInUseError):
            agent = await stack.enter_async_context(open_agent(config, plugins))
            credentials = Credentials(config.agent)
            await stack.enter_async_context(listening(agent, config.agent.listen, credentials))
            os.environ.update(AGENTENV_URL=local_url(config.agent.listen), AGENTENV_API_KEY=credentials.api_key)
        with redirect_stdout(sys.stderr):
            for command in commands:
                await in_own_thread(partial(command.main, [], standalone_mode=False))
