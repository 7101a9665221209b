"""The VMM for production: stock Firecracker, on KVM."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.vmm import Vmm
from agentenv_plugins.firecracker.release import FirecrackerSettings
from agentenv_plugins.firecracker.vmm import Firecracker


@hookimpl
def agentenv_settings() -> type[Settings]:
    return FirecrackerSettings


@hookimpl
def agentenv_vmm(host: Host) -> Sequence[Vmm]:
    return [Firecracker(host.settings(FirecrackerSettings), host.home)]
