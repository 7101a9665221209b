"""Plugins offer providers, and the configuration picks among them."""

import pytest

from agentenv_host.agent.providers import Survey
from agentenv_host.plugin.density import Density
from agentenv_host.plugin.errors import HostError, InvalidError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.provider import Check
from agentenv_host.state.config import load_config


class SqueezeSettings(Settings):
    table = "squeeze"
    possible: bool = True
    name: str = "squeeze"


class Squeeze(Density):
    rank = 99

    def __init__(self, settings):
        self.name, self._possible = settings.name, settings.possible

    def checks(self):
        return [Check("a vice", self._possible, "buy one")]

    def balloon(self):
        return None

    def observe(self, tenants, *, under_pressure):
        pass

    async def finish(self):
        pass


class SqueezePlugin:
    @hookimpl
    def agentenv_settings(self):
        return SqueezeSettings

    @hookimpl
    def agentenv_density(self, host):
        return [Squeeze(host.settings(SqueezeSettings))]


@pytest.fixture
def survey(tmp_path):
    def take(text):
        (tmp_path / "config.toml").write_text(text)
        plugins = PluginManager([SqueezePlugin()])
        return Survey(load_config(plugins.settings(), {"AGENTENV_CONFIG": str(tmp_path / "config.toml")}), plugins)

    return take


def test_the_built_ins_fill_every_hook(survey):
    assert {choice.kind: [offer.name for offer, _ in choice.offers] for choice in survey("").choices()} == {
        "supervisor": ["systemd", "process"],
        "vmm": ["firecracker", "qemu"],
        "storage": ["ublk", "fuse"],
        "network": ["netns"],
        "images": ["oci"],
        "density": ["squeeze", "balloon"],
        "proxy": ["http"],
        "filesystem": ["ext4"],
        "guest": ["debian"],
        "builder": ["builtin"],
        "jailer": ["chroot"],
    }


def test_auto_takes_the_best_that_can_run_and_logs_why(survey, caplog):
    caplog.set_level("INFO")
    assert survey("").density.pick().name == "squeeze"
    assert survey("[squeeze]\npossible = false").density.pick().name == "balloon"
    assert "squeeze needs a vice" in caplog.text


def test_a_named_provider_is_used_or_fails_and_is_never_replaced(survey):
    assert survey('[providers]\ndensity = "balloon"').density.pick().name == "balloon"
    with pytest.raises(HostError, match=r"squeeze needs a vice \(buy one\)"):
        survey('[providers]\ndensity = "squeeze"\n[squeeze]\npossible = false').density.pick()
    with pytest.raises(InvalidError, match="no vmm provider 'xen'"):
        survey('[providers]\nvmm = "xen"')


def test_two_providers_cannot_share_a_name(survey):
    with pytest.raises(HostError, match="two plugins claim the density provider 'balloon'"):
        survey('[squeeze]\nname = "balloon"')
