"""All that depends on the CPU's architecture, which is x86-64."""

import functools
import os
from pathlib import Path

from agentenv_host.plugin.provider import Check

ARCHITECTURE = "x86_64"
OCI_ARCHITECTURE = "amd64"
KVM = Path("/dev/kvm")


@functools.cache
def _first_processor() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def model() -> str:
    """Equal on hosts between which a snapshot can move."""
    processor = _first_processor()
    return f"{processor['vendor_id']} family {processor['cpu family']} model {processor['model']}"


def timestamp_counter_khz() -> int:
    """The kernel derives BogoMIPS from the counter's rate, which it shows nowhere else."""
    return round(float(_first_processor()["bogomips"]) * 500)


def architecture_check() -> Check:
    return Check("an x86-64 processor", os.uname().machine == ARCHITECTURE, "no other is supported")


def kvm_check() -> Check:
    # The node alone proves nothing: software flavours of KVM, such as PVM, cannot run a stock kernel.
    assisted = not {"vmx", "svm"}.isdisjoint(_first_processor().get("flags", "").split())
    if not assisted:
        fix = "enable VT-x or AMD-V in the firmware; on a cloud VM, enable nested virtualisation"
        return Check("hardware virtualisation (vmx or svm)", False, fix)
    return Check("hardware virtualisation (/dev/kvm)", KVM.exists(), "modprobe kvm_intel, or kvm_amd")
