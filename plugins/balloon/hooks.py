from collections.abc import Sequence

from agentenv_host.plugin.density import Density
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_plugins.balloon.controller import BalloonDensity, BalloonSettings


@hookimpl
def agentenv_settings() -> type[Settings]:
    return BalloonSettings


@hookimpl
def agentenv_density(host: Host) -> Sequence[Density]:
    return [BalloonDensity(host)]
