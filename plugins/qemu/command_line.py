"""QEMU's arguments. A snapshot restores only onto the same devices, so these are a stored format. No I/O."""

from collections.abc import Sequence

from agentenv_host.plugin import cpu, network, vmm

MONITOR_SOCKET = "monitor"

# The translation cache, in MiB. With 32, a shell and git overflow it and run several times slower.
_EMULATOR = "tcg,tb-size=128"
# The x86-64-v2 level, which distributions and Python wheels assume. Anything wider emulates slowly.
# Without arat the guest does not trust its timer when idle, and keeps a periodic tick.
_EMULATED_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+arat"


def boot(machine: vmm.Machine, kernel_arguments: Sequence[str], *, kvm: bool, model: str | None = None) -> list[str]:
    if not kvm:
        # An emulated guest fails to calibrate its TSC, and gains nothing from side-channel mitigations.
        emulated = [f"tsc_early_khz={cpu.timestamp_counter_khz()}", "tsc=reliable", "mitigations=off"]
        emulated.append("norandmaps")  # or each new process would have its libraries translated again
        # QEMU 7.2's cmpxchg16b can leave junk in the flags, and the kernel's allocator uses it all the time.
        kernel_arguments = [*kernel_arguments, *emulated, "clearcpuid=cx16"]
    return [
        *_hardware(machine, kvm=kvm, model=model),
        *("-object", f"memory-backend-ram,id=ram,size={machine.memory_mib}M"),
        *("-kernel", vmm.KERNEL, "-initrd", vmm.INITRAMFS),
        *("-append", " ".join([*kernel_arguments, "reboot=t"])),
    ]


def restore(machine: vmm.Machine, *, kvm: bool, model: str | None = None) -> list[str]:
    return [
        *_hardware(machine, kvm=kvm, model=model),
        *("-object", f"memory-backend-file,id=ram,size={machine.memory_mib}M,mem-path={vmm.MEMORY_IMAGE},share=off"),
        *("-incoming", "defer"),
    ]


def processor(model: str | None, *, kvm: bool, count: int = 1) -> list[str]:
    """Without `enforce`, QEMU would leave out what the host lacks, and only warn."""
    usual = "host" if kvm else _EMULATED_CPU
    # With a thread for each vCPU, one can run a stale breakpoint while another patches the kernel, which then panics.
    emulator = _EMULATOR if count == 1 else f"{_EMULATOR},thread=single"
    return ["-accel", "kvm" if kvm else emulator, "-cpu", f"{model},enforce=on" if model else usual, "-smp", str(count)]


def _hardware(machine: vmm.Machine, *, kvm: bool, model: str | None) -> list[str]:
    # The last two let `xen-save-devices-state`, which needs no Xen, write what a migration can load.
    board = "microvm,pit=on,pic=on,rtc=on,memory-backend=ram,suppress-vmdesc=on"
    drive = "if=none,format=raw,cache=none,file.locking=off,werror=report"
    arguments = [
        *("-machine", board, "-global", "migration.send-configuration=off"),
        *processor(model, kvm=kvm, count=machine.cpu_count),
        *("-m", str(machine.memory_mib)),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"),
        *("-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console"),
        *("-qmp", f"unix:{vmm.WORK}/{MONITOR_SOCKET},server=on,wait=off"),
        *("-netdev", f"tap,id=net,ifname={network.TAP},script=no,downscript=no"),
        *("-device", f"virtio-net-device,netdev=net,mac={network.GUEST_MAC},guest_announce=off"),
    ]
    for number, (path, read_only) in enumerate(machine.disks()):
        backend = "if=none,driver=null-co,size=0" if path in machine.empty else f"file={path},{drive}"
        arguments += ["-drive", f"id=disk{number},{'readonly=on' if read_only else 'discard=unmap'},{backend}"]
        arguments += ["-device", f"virtio-blk-device,drive=disk{number}"]
    if balloon := machine.balloon:
        options = f"free-page-reporting={_on(balloon.free_page_reporting)},deflate-on-oom={_on(balloon.deflate_on_oom)}"
        arguments += ["-device", f"virtio-balloon-device,{options}"]
    return arguments


def _on(flag: bool) -> str:
    return "on" if flag else "off"
