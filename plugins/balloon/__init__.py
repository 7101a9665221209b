"""Memory density: gives each VM a balloon device, through which its guest returns the pages that it frees."""

from collections.abc import Sequence

from agentenv_host.plugin.density import Balloon, Density
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings


class BalloonSettings(Settings):
    table = "balloon"
    enabled: bool = True
    free_page_reporting: bool = True


class BalloonDensity(Density):
    name = "balloon"

    def __init__(self, settings: BalloonSettings) -> None:
        self._settings = settings

    def balloon(self) -> Balloon | None:
        if not self._settings.enabled:
            return None
        return Balloon(free_page_reporting=self._settings.free_page_reporting, deflate_on_oom=True)


@hookimpl
def agentenv_settings() -> type[Settings]:
    return BalloonSettings


@hookimpl
def agentenv_density(host: Host) -> Sequence[Density]:
    return [BalloonDensity(host.settings(BalloonSettings))]
