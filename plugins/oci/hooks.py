"""The plugin's entry point. It is not the package itself, so that the block server imports none of the agent."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.images import ImageSource
from agentenv_plugins.oci.source import OciSettings, OciSource


@hookimpl
def agentenv_settings() -> type[Settings]:
    return OciSettings


@hookimpl
def agentenv_images(host: Host) -> Sequence[ImageSource]:
    return [OciSource(host.settings(OciSettings), host.timeout_scale)]
