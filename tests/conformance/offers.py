"""How the suites come by the built-in providers, and by a registry."""

import pytest

from agentenv_host.plugin.manager import PluginManager
from agentenv_host.testing.images import ImagesSuite
from agentenv_plugins.oci.source import OciSettings
from tests.images.registry import docker_config


def offered(kind, name):
    """Through its plugin's hook."""
    return lambda host: next(offer for offer in getattr(PluginManager(), kind)(host) if offer.name == name)


class OciSuite(ImagesSuite):
    @pytest.fixture
    def registry_proxy(self, bare_registry):
        with bare_registry.on_loopback() as registry_proxy:
            yield registry_proxy

    @pytest.fixture
    def settings(self, registry_proxy, tmp_path):
        (tmp_path / "docker.json").write_text(docker_config(registry_proxy.address))
        return [OciSettings(docker_config=tmp_path / "docker.json")]

    @pytest.fixture
    def repository(self, registry_proxy):
        return f"{registry_proxy.address}/conformance"
