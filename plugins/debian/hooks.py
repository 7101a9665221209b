"""The plugin's entry point."""

from collections.abc import Sequence

from agentenv_host.plugin.guest import GuestBuilder
from agentenv_host.plugin.hooks import hookimpl
from agentenv_plugins.debian.provider import DebianGuest

AGENTENV_API = 2


@hookimpl
def agentenv_guest() -> Sequence[GuestBuilder]:
    return [DebianGuest()]
