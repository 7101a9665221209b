"""`qemu.cpu`: a named CPU model, which guests see alike on every host that can provide it."""

import asyncio

from agentenv_host.plugin import cpu
from agentenv_host.plugin.errors import InvalidError
from agentenv_plugins.qemu import command_line

_QUIT = b'{"execute": "qmp_capabilities"}\n{"execute": "quit"}\n'


async def check(binary: str, model: str, *, kvm: bool) -> None:
    """Has QEMU make that processor, and no more."""
    bare = (
        "-machine",
        "microvm",
        "-m",
        "16",
        "-S",
        "-nodefaults",
        "-no-user-config",
        "-display",
        "none",
        "-qmp",
        "stdio",
    )
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        binary, *bare, *command_line.processor(model, kvm=kvm), stdin=pipe, stdout=pipe, stderr=pipe
    )
    _, errors = await process.communicate(_QUIT)
    if process.returncode:
        problem = " ".join(errors.decode(errors="replace").split())[-600:]
        hint = f"choose a qemu.cpu that the oldest host can provide; `{binary} -cpu help` lists them"
        raise InvalidError(f"QEMU cannot give guests the processor {model} here: {problem}", hint=hint)


def cpu_name(model: str, *, kvm: bool) -> str:
    """KVM shows guests the host's vendor. An emulated guest keeps time by the rate of the host's counter."""
    return f"{cpu.vendor()} as {model}" if kvm else f"{model}, emulated at {cpu.timestamp_counter_khz() / 1e6:.1f} GHz"


def guest_processor() -> cpu.Processor:
    """The model sets the stepping and the flags, and `check` has shown that this host has those."""
    return cpu.Processor(stepping="", flags="", kernel=cpu.kernel_series())
