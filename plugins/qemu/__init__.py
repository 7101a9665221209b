"""A VMM for any host: QEMU's microvm, on KVM or emulated."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.vmm import Vmm
from agentenv_plugins.qemu.vmm import Qemu, QemuSettings


@hookimpl
def agentenv_settings() -> type[Settings]:
    return QemuSettings


@hookimpl
def agentenv_vmm(host: Host) -> Sequence[Vmm]:
    return [Qemu(host.settings(QemuSettings))]
