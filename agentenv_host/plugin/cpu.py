"""All that depends on the CPU's architecture, which is x86-64."""

import functools
import os
import re
from pathlib import Path

from agentenv_host.plugin.provider import Check
from agentenv_host.plugin.stored import Stored

ARCHITECTURE = "x86_64"
OCI_ARCHITECTURE = "amd64"
KVM = Path("/dev/kvm")

_INSTRUCTION_SETS = re.compile(r"(s?sse|avx|amx_|bmi).*|v?(aes|pclmulqdq)|fma|f16c|adx|gfni|sha_ni|movbe|xsave|pku")
"""The flags of what a guest would fault without. Others come and go with the kernel and the microcode."""
_BITS = {
    (1, 0, "ecx"): "1 pclmulqdq 9 ssse3 12 fma 19 sse4_1 20 sse4_2 22 movbe 25 aes 26 xsave 28 avx 29 f16c",
    (7, 0, "ebx"): "3 bmi1 5 avx2 8 bmi2 16 avx512f 17 avx512dq 19 adx 21 avx512ifma 26 avx512pf 27 avx512er "
    "28 avx512cd 29 sha_ni 30 avx512bw 31 avx512vl",
    (7, 0, "ecx"): "1 avx512vbmi 3 pku 6 avx512_vbmi2 8 gfni 9 vaes 10 vpclmulqdq 11 avx512_vnni 12 avx512_bitalg "
    "14 avx512_vpopcntdq",
    (7, 0, "edx"): "2 avx512_4vnniw 3 avx512_4fmaps 8 avx512_vp2intersect 22 amx_bf16 23 avx512_fp16 24 amx_tile "
    "25 amx_int8",
    (7, 1, "eax"): "4 avx_vnni 5 avx512_bf16",
    (0x80000001, 0, "ecx"): "6 sse4a",
}
CPUID_BITS = {flag: (*at, int(bit)) for at, bits in _BITS.items() for bit, flag in re.findall(r"(\d+) (\w+)", bits)}
"""The leaf, subleaf, register and bit that announce an instruction set, by its name in /proc/cpuinfo."""


class Processor(Stored):
    """What a guest on KVM relies on in its host, besides the processor's `model`."""

    stepping: str
    """Empty for a guest whose CPU template sets it."""
    flags: str
    """With spaces between."""
    kernel: tuple[int, int]

    def obstacle_to(self, earlier: "Processor") -> str | None:
        """Why a guest that ran on `earlier` cannot go on here. KVM's state moves to a newer kernel, and never back."""
        if earlier.stepping not in ("", self.stepping):
            return f"was made on a processor of stepping {earlier.stepping}, and this host's is {self.stepping}"
        if missing := sorted(set(earlier.flags.split()) - set(self.flags.split())):
            return f"was made on a processor with {', '.join(missing)}, which this host lacks"
        if earlier.kernel > self.kernel:
            return "was made on Linux {}.{}, and this host runs the older {}.{}".format(*earlier.kernel, *self.kernel)
        return None


@functools.cache
def _first_processor() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def vendor() -> str:
    return _first_processor()["vendor_id"]


def model() -> str:
    """Equal on hosts between which a snapshot can move without a CPU template."""
    processor = _first_processor()
    return f"{vendor()} family {processor['cpu family']} model {processor['model']}"


def processor() -> Processor:
    relied_on = " ".join(sorted(filter(_INSTRUCTION_SETS.fullmatch, flags())))
    return Processor(stepping=_first_processor()["stepping"], flags=relied_on, kernel=kernel_series())


def flags() -> set[str]:
    return set(_first_processor().get("flags", "").split())


def kernel_series() -> tuple[int, int]:
    major, minor, *_ = re.findall(r"\d+", os.uname().release)
    return int(major), int(minor)


def timestamp_counter_khz() -> int:
    """The kernel derives BogoMIPS from the counter's rate, which it shows nowhere else."""
    return round(float(_first_processor()["bogomips"]) * 500)


def architecture_check() -> Check:
    return Check("an x86-64 processor", os.uname().machine == ARCHITECTURE, "no other is supported")


def kvm_check() -> Check:
    # The node alone proves nothing: software flavours of KVM, such as PVM, cannot run a stock kernel.
    assisted = not {"vmx", "svm"}.isdisjoint(flags())
    if not assisted:
        fix = "enable VT-x or AMD-V in the firmware; on a cloud VM, enable nested virtualisation"
        return Check("hardware virtualisation (vmx or svm)", False, fix)
    return Check("hardware virtualisation (/dev/kvm)", KVM.exists(), "modprobe kvm_intel, or kvm_amd")
