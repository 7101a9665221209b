"""Boot, capture and restore on Firecracker."""

import asyncio
import mmap
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Self

from agentenv_host.plugin import cpu, network, vmm
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.provider import Check, Demand, Report
from agentenv_host.plugin.vmm import WORK, Capture, Jail, Machine, Vm, Vmm, VmmIdentity
from agentenv_plugins.firecracker import api, cpu_template, host_settings, limits, release
from agentenv_plugins.firecracker.binaries import Binaries, Binary
from agentenv_plugins.firecracker.capture import Capturer
from agentenv_plugins.firecracker.features import Features
from agentenv_plugins.firecracker.patching import load_with_patch

_BINARY = "/firecracker"
_DEVICES, _NO_DISK = (cpu.KVM, Path("/dev/net/tun"), Path("/dev/urandom")), Path("/dev/null")
_STATE = "state"
# A keyboard controller reset is how a guest ends Firecracker. The rest skips probing for absent hardware.
_KERNEL_ARGUMENTS = ("reboot=k", "pci=off", "i8042.noaux", "i8042.nomux", "i8042.dumbkbd")


class Firecracker(Vmm):
    name = "firecracker"
    rank = 10
    starts_ahead = True
    changes_disks = True

    def __init__(self, settings: release.FirecrackerSettings, home: Path) -> None:
        self._settings = settings
        self._binaries = Binaries(settings, home)
        self._others: dict[str, Firecracker] = {}
        self._removable: list[Binary] = []
        self._template: cpu_template.CpuTemplate | None = None
        self._guest_processor: cpu.Processor | None = None

    def checks(self) -> Sequence[Check]:
        return [cpu.kvm_check(), *self._binaries.checks(), *host_settings.checks()]

    def checks_for(self, demand: Demand) -> Sequence[Check]:
        return [limits.mappings_check(demand)]

    async def set_up(self, report: Report) -> None:
        settings, wanted = self._settings, self._binaries.wanted
        if not wanted.exists():
            report(f"Downloading {settings.release_url}")
            with host_failure("install Firecracker"):
                await asyncio.to_thread(release.download, settings.release_url, settings.release_sha256, wanted)

    async def start(self) -> None:
        self.processor = self._guest_processor = cpu.processor()
        if setting := self._settings.cpu_template:
            self._template = await asyncio.to_thread(cpu_template.load, setting)
            self._guest_processor = self._template.guest_processor()
        self._use(ours := await asyncio.to_thread(self._binaries.choose))
        kept = await asyncio.to_thread(self._binaries.kept)
        self._removable = [each for each in kept if each.path not in (ours.path, self._binaries.wanted)]
        # Of two in one series, the newer comes later.
        self._others = {each.series: copy(self)._use(each) for each in kept if each.series != ours.series}

    def _use(self, binary: Binary) -> Self:
        self._binary, self._features = binary, Features(binary.version)
        self.reports_free_pages = self._features.free_page_reporting
        self.patches_memory = self._features.patches_memory
        return self

    def identity(self) -> VmmIdentity:
        return VmmIdentity(self.name, self._binary.series, self._template.cpu_name() if self._template else cpu.model())

    def guest_processor(self) -> cpu.Processor | None:
        return self._guest_processor

    def without_cpu_template(self) -> Vmm:
        if not self._template:
            return self
        plain = copy(self)
        plain._template, plain._guest_processor = None, self.processor
        return plain

    def other_versions(self) -> Mapping[str, Vmm]:
        return self._others

    async def keep_versions(self, versions: Collection[str]) -> None:
        self._others = {series: other for series, other in self._others.items() if series in versions}
        for binary in set(self._removable) - {other._binary for other in self._others.values()}:
            await asyncio.to_thread(binary.path.unlink, missing_ok=True)

    async def start_ahead(self, jail: Jail) -> None:
        await self._run(jail)
        (await jail.connect(api.SOCKET)).close()

    async def boot(self, jail: Jail, machine: Machine, kernel_arguments: Sequence[str]) -> Vm:
        _fill_empty_drives(jail, machine)
        await self._run(jail)
        for path, body in self._configuration(machine, kernel_arguments):
            await api.call(jail, "PUT", path, body)
        await api.call(jail, "PUT", "/actions", {"action_type": "InstanceStart"})
        return await self.attach(jail, machine)

    async def restore(self, jail: Jail, machine: Machine, state: bytes) -> Vm:
        await self._load(jail, machine, state, resume=True)
        return await self.attach(jail, machine)

    async def load_ahead(self, jail: Jail, machine: Machine, state: bytes) -> None:
        await self._load(jail, machine, state, resume=False)

    async def load_patched(self, jail: Jail, machine: Machine, state: bytes, patch: MemoryPatch) -> None:
        await self._load(jail, machine, state, resume=False, patch=patch)

    async def attach(self, jail: Jail, machine: Machine) -> Vm:
        return _FirecrackerVm(jail, Capturer(jail, self._features, machine.memory_mib))

    async def _load(
        self, jail: Jail, machine: Machine, state: bytes, *, resume: bool, patch: MemoryPatch | None = None
    ) -> None:
        _fill_empty_drives(jail, machine)
        jail.put(_STATE, state)
        await self._run(jail)
        load: dict[str, object] = {
            "snapshot_path": f"{WORK}/{_STATE}",
            "mem_backend": {"backend_type": "File", "backend_path": vmm.MEMORY_IMAGE},
            self._features.dirty_tracking_key: True,
            "resume_vm": resume,
        }
        call = partial(api.call, jail, "PUT", "/snapshot/load", load)
        if patch:
            (await jail.connect(api.SOCKET)).close()  # or all of its start would be traced
            await load_with_patch(jail.pid, machine.memory_mib << 20, patch, call)
        else:
            await call()
        jail.discard(_STATE)

    async def _run(self, jail: Jail) -> None:
        if jail.started:
            return
        jail.expose(self._binary.path, _BINARY)
        for device in _DEVICES:
            jail.expose(device, str(device), writable=True)
        await jail.run([_BINARY, "--api-sock", f"{WORK}/{api.SOCKET}", "--level", "Warning"])

    def _configuration(
        self, machine: Machine, kernel_arguments: Sequence[str]
    ) -> Iterator[tuple[str, dict[str, object]]]:
        """The path and body of each PUT that configures a VM."""
        arguments = " ".join([*kernel_arguments, *_KERNEL_ARGUMENTS])
        yield "/boot-source", {"kernel_image_path": vmm.KERNEL, "initrd_path": vmm.INITRAMFS, "boot_args": arguments}
        size = {"vcpu_count": machine.cpu_count, "mem_size_mib": machine.memory_mib}
        static = {"cpu_template": self._template.name} if self._template and self._template.custom is None else {}
        yield "/machine-config", {**size, **static, "track_dirty_pages": True}
        if self._template and self._template.custom is not None:
            yield "/cpu-config", self._template.custom
        for path, read_only in machine.disks():
            # Without Writeback the guest is offered no flush, and its fsync stops in our page cache.
            mode = {"is_read_only": read_only, "cache_type": "Unsafe" if read_only else "Writeback"}
            mode["io_engine"] = "Async" if self._settings.async_disks and path != vmm.TOOLS_DISK else "Sync"
            name = Path(path).stem
            yield f"/drives/{name}", {"drive_id": name, "path_on_host": path, "is_root_device": False, **mode}
        card = {"host_dev_name": network.TAP, "guest_mac": network.GUEST_MAC}
        yield "/network-interfaces/eth0", {"iface_id": "eth0", **card}
        if balloon := machine.balloon:
            device: dict[str, object] = {"amount_mib": 0, "deflate_on_oom": balloon.deflate_on_oom}
            if self._features.free_page_reporting:
                device["free_page_reporting"] = balloon.free_page_reporting
            yield "/balloon", device


class _FirecrackerVm(Vm):
    def __init__(self, jail: Jail, capturer: Capturer) -> None:
        self._jail = jail
        self._capturer = capturer
        self._balloon_mib = 0

    async def freeze(self) -> None:
        await api.call(self._jail, "PATCH", "/vm", {"state": "Paused"})

    async def thaw(self) -> None:
        await api.call(self._jail, "PATCH", "/vm", {"state": "Resumed"})

    async def capture(self, *, previous_lost: bool) -> Capture:
        return await self._capturer.capture(previous_lost=previous_lost, sparingly=False)

    async def capture_sparingly(self, *, previous_lost: bool) -> Capture:
        return await self._capturer.capture(previous_lost=previous_lost, sparingly=True)

    async def resize_balloon(self, size_bytes: int) -> None:
        wanted_mib = size_bytes >> 20
        if wanted_mib > self._balloon_mib:
            wanted_mib = min(wanted_mib, self._balloon_mib + await asyncio.to_thread(_safe_growth_mib, self._jail.pid))
        await api.call(self._jail, "PATCH", "/balloon", {"amount_mib": wanted_mib})
        self._balloon_mib = wanted_mib

    async def announce_root_size(self) -> None:
        name = Path(vmm.ROOT_DISK).stem
        await api.call(self._jail, "PATCH", f"/drives/{name}", {"drive_id": name, "path_on_host": vmm.ROOT_DISK})

    async def disconnect(self) -> None:
        """No connection is kept between calls."""


def _fill_empty_drives(jail: Jail, machine: Machine) -> None:
    """Firecracker opens a file for every drive. The guest binds no driver to these."""
    for path in machine.empty:
        jail.expose(_NO_DISK, path, writable=True)


def _safe_growth_mib(pid: int) -> int:
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    spare = int(limit * limits.BALLOON_SHARE) - Path(f"/proc/{pid}/maps").read_bytes().count(b"\n")
    return max(spare // limits.MAPPINGS_PER_PAGE * mmap.PAGESIZE >> 20, 0)
