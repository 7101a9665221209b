"""Offers the real Firecracker provider on a host without KVM, to run `vmm.c`. The first release loads it too."""

from agentenv_host.plugin.hooks import hookimpl
from agentenv_plugins.firecracker.release import FirecrackerSettings
from agentenv_plugins.firecracker.vmm import Firecracker


class StandIn(Firecracker):
    name = "stand-in"

    def checks(self):
        return []


@hookimpl
def agentenv_vmm(host):
    return [StandIn(host.settings(FirecrackerSettings), host.home)]
