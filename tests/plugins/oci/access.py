"""The plugin, logged in at a registry proxy."""

from agentenv_plugins.oci.source import OciSettings, OciSource
from tests.hosts.host import TIMEOUT_SCALE
from tests.images.registry import docker_config


def open_source(registry_proxy, folder, config=None, **settings):
    """`config` is the text of Docker's config file."""
    (path := folder / "docker.json").write_text(docker_config(registry_proxy.address) if config is None else config)
    return OciSource(OciSettings(docker_config=path, **{"retries": 1} | settings), TIMEOUT_SCALE)
