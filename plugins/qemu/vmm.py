"""Boot, capture and restore on QEMU."""

import asyncio
import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from copy import copy
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from agentenv_host.plugin import cpu
from agentenv_host.plugin.changed_pages import capture_changed_pages
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.memory_patch import MemoryPatch, mappings_of
from agentenv_host.plugin.provider import Check
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.plugin.vmm import MEMORY_IMAGE, WORK, Capture, Jail, Machine, Vm, Vmm, VmmIdentity
from agentenv_plugins.qemu import command_line, cpu_model
from agentenv_plugins.qemu.monitor import Monitor

_STATE = "state"
_LIBRARIES = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache")
_DEVICES = ("/dev/net/tun", "/dev/null", "/dev/urandom")


class QemuSettings(Settings):
    table = "qemu"
    binary: str = f"qemu-system-{cpu.ARCHITECTURE}"
    accelerator: Literal["auto", "kvm", "emulated"] = "auto"
    cpu: str | None = Field(default=None, pattern=r"^\w[\w.-]*(,[+-]?\w[\w.-]*(=[\w.-]+)?)*$")
    """A CPU model and its options, as for `-cpu`."""

    @field_validator("cpu")
    @classmethod
    def _is_the_same_everywhere(cls, model: str | None) -> str | None:
        if model and model.partition(",")[0] in ("host", "max", "help"):
            raise ValueError("it must name a model that is the same on every host, such as Haswell-noTSX-IBRS")
        return model


class Qemu(Vmm):
    name = "qemu"
    opens_memory_for_writing = True
    exits_cleanly_on_a_signal = True
    reports_free_pages = True
    patches_memory = True
    changes_disks = truncates_disks = True

    def __init__(self, settings: QemuSettings) -> None:
        self._settings = settings
        self._model = settings.cpu
        found = shutil.which(settings.binary)
        self._binary = Path(found).resolve() if found else None
        self._kvm = settings.accelerator == "kvm" or (settings.accelerator == "auto" and cpu.kvm_check().met)

    def checks(self) -> Sequence[Check]:
        installed = bool(self._binary and self._binary.is_relative_to("/usr"))
        kvm = cpu.kvm_check()
        if self._settings.accelerator != "kvm":
            need = "KVM: without it QEMU emulates, which is slow and is not a security boundary"
            kvm = Check(need, self._kvm, kvm.fix, optional=True)
        return [Check(f"{self._settings.binary}, under /usr", installed, "apt install qemu-system-x86"), kvm]

    async def start(self) -> None:
        process = await asyncio.create_subprocess_exec(str(self._binary), "--version", stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        if not (version := re.search(rb"version (\d+\.\d+)", output)):
            raise HostError(f"{self._binary} does not say its version", hint="reinstall QEMU")
        self._version = version[1].decode()
        self.processor = cpu.processor() if self._kvm else None
        if self._model:
            await cpu_model.check(str(self._binary), self._model, kvm=self._kvm)

    def identity(self) -> VmmIdentity:
        if self._model:
            return VmmIdentity(self.name, self._version, cpu_model.cpu_name(self._model, kvm=self._kvm))
        return VmmIdentity(self.name, self._version, f"{cpu.model()}{'' if self._kvm else ', emulated'}")

    def guest_processor(self) -> cpu.Processor | None:
        return cpu_model.guest_processor() if self._model and self._kvm else self.processor

    def without_cpu_template(self) -> Vmm:
        if not self._model:
            return self
        plain = copy(self)
        plain._model = None
        return plain

    async def boot(self, jail: Jail, machine: Machine, kernel_arguments: Sequence[str]) -> Vm:
        await self._run(jail, command_line.boot(machine, kernel_arguments, kvm=self._kvm, model=self._model))
        return await self.attach(jail, machine)

    async def restore(self, jail: Jail, machine: Machine, state: bytes) -> Vm:
        await self._run(jail, command_line.restore(machine, kvm=self._kvm, model=self._model))
        monitor = await Monitor.open(await jail.connect(command_line.MONITOR_SOCKET))
        with ExitStack() as undo:
            undo.callback(monitor.close)
            await _send_state(jail, monitor, state)
            await monitor.wait_for("RESUME")
            undo.pop_all()
        return _QemuVm(jail, machine, monitor)

    async def load_patched(self, jail: Jail, machine: Machine, state: bytes, patch: MemoryPatch) -> None:
        await self._run(jail, [*command_line.restore(machine, kvm=self._kvm, model=self._model), "-S"])
        with closing(await Monitor.open(await jail.connect(command_line.MONITOR_SOCKET))) as monitor:
            await monitor.execute(
                "migrate-set-capabilities", {"capabilities": [{"capability": "events", "state": True}]}
            )
            await in_own_thread(lambda: patch.write(jail.pid, mappings_of(jail.pid, MEMORY_IMAGE)))
            await _send_state(jail, monitor, state)
            await monitor.wait_for("MIGRATION completed")

    async def attach(self, jail: Jail, machine: Machine) -> Vm:
        return _QemuVm(jail, machine, await Monitor.open(await jail.connect(command_line.MONITOR_SOCKET)))

    async def _run(self, jail: Jail, arguments: Sequence[str]) -> None:
        for path in _LIBRARIES:
            jail.expose(Path(path), path)
        for path in (*_DEVICES, *([str(cpu.KVM)] if self._kvm else [])):
            jail.expose(Path(path), path, writable=True)
        await jail.run([str(self._binary), *arguments])


async def _send_state(jail: Jail, monitor: Monitor, state: bytes) -> None:
    # Through a unix socket, the one migration URI whose syntax is the same in every QEMU version.
    await monitor.execute("migrate-incoming", {"uri": f"unix:{WORK}/incoming"})
    with await jail.connect("incoming") as incoming:
        await asyncio.get_running_loop().sock_sendall(incoming, state)


class _QemuVm(Vm):
    def __init__(self, jail: Jail, machine: Machine, monitor: Monitor) -> None:
        self._jail = jail
        self._memory_bytes = machine.memory_mib << 20
        self._monitor = monitor

    async def freeze(self) -> None:
        await self._monitor.execute("stop")

    async def thaw(self) -> None:
        await self._monitor.execute("cont")

    async def capture(self, *, previous_lost: bool) -> Capture:
        """Always takes every page changed since the restore, so a lost capture changes nothing."""
        # With `live`, QEMU would deactivate its disks for a migration target to take over.
        await self._monitor.execute("xen-save-devices-state", {"filename": f"{WORK}/{_STATE}", "live": False})
        state = self._jail.take_bytes(_STATE)
        address = await self._memory_address()
        return await capture_changed_pages(self._jail, state, [range(address, address + self._memory_bytes)])

    async def resize_balloon(self, size_bytes: int) -> None:
        await self._monitor.execute("balloon", {"value": self._memory_bytes - size_bytes})

    async def announce_root_size(self) -> None:
        """QEMU has found the new size by itself, but interrupts the guest only for a resize."""
        (root,) = (each for each in await self._monitor.execute("query-block") if each["device"] == "disk0")
        await self._monitor.execute(
            "block_resize", {"device": "disk0", "size": root["inserted"]["image"]["virtual-size"]}
        )

    async def _memory_address(self) -> int:
        answer = await self._monitor.execute("human-monitor-command", {"command-line": "gpa2hva 0"})
        if not (address := re.search(r"\(ram\) is (0x[0-9a-f]+)", answer)):
            raise HostError(f"QEMU does not say where its guest's memory is: {answer!r}")
        return int(address[1], 16)

    async def ended_by_guest(self) -> bool | None:
        return await self._monitor.shut_down_by_guest()

    async def disconnect(self) -> None:
        self._monitor.close()
