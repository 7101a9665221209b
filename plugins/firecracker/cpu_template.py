"""CPU templates: what `firecracker.cpu_template` names, and what a guest that booted with it needs of a host.

Firecracker applies a template at boot. A snapshot has the resulting CPUID, and a restore checks none of it against the
host. So we compare what the template leaves visible: a template that hides too little cannot crash a guest that moves.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentenv_host.plugin import cpu
from agentenv_host.plugin.errors import InvalidError

_SKYLAKE, _CASCADE_LAKE, _ICE_LAKE = (
    f"GenuineIntel family 6 model {model} stepping {stepping}" for model, stepping in ((85, 4), (85, 7), (106, 6))
)
_MILAN = "AuthenticAMD family 25 model 1 stepping 1"
_IVY_BRIDGE = frozenset(["aes", "avx", "f16c", "pclmulqdq", "sse", "sse2", "sse4_1", "sse4_2", "ssse3", "xsave"])
_HASWELL = _IVY_BRIDGE | {"avx2", "bmi1", "bmi2", "fma", "movbe"}
_STATIC = {
    "C3": (
        _IVY_BRIDGE | {"avx512_bitalg", "avx512_vbmi2", "gfni", "vaes", "vpclmulqdq"},
        (_SKYLAKE, _CASCADE_LAKE, _ICE_LAKE),
    ),
    "T2": (_HASWELL, (_SKYLAKE, _CASCADE_LAKE, _ICE_LAKE)),
    "T2S": (_HASWELL, (_SKYLAKE, _CASCADE_LAKE)),
    "T2CL": (_HASWELL, (_CASCADE_LAKE, _ICE_LAKE)),
    "T2A": (_HASWELL, (_MILAN,)),
}
"""The instruction sets that each leaves visible, and the only processors on which Firecracker boots with it."""
_SIGNATURE, _SIGNATURE_BITS = (1, 0, "eax"), [*range(12), *range(16, 28)]
"""The family, the model and the stepping."""

_Number = Annotated[str, Field(pattern=r"^(0x[0-9a-fA-F]+|0b[01]+)$")]


class _Register(BaseModel):
    name: Literal["eax", "ebx", "ecx", "edx"] = Field(alias="register")
    bitmap: str = Field(pattern=r"^(0b)?_*([01x]_*){0,32}$")


class _Leaf(BaseModel):
    leaf: _Number
    subleaf: _Number
    flags: int
    modifiers: list[_Register]


class _Custom(BaseModel):
    model_config = ConfigDict(extra="forbid")
    cpuid_modifiers: list[_Leaf] = []
    msr_modifiers: list[Any] = []
    kvm_capabilities: list[Any] = []

    def forced_bits(self) -> dict[tuple[int, int, str, int], bool]:
        """By leaf, subleaf, register and bit. Of two modifiers of one bit, the later wins."""
        return {
            (int(leaf.leaf, 0), int(leaf.subleaf, 0), register.name, bit): digit == "1"
            for leaf in self.cpuid_modifiers
            for register in leaf.modifiers
            for bit, digit in enumerate(reversed(register.bitmap.removeprefix("0b").replace("_", "")))
            if digit != "x"
        }


@dataclass(frozen=True)
class CpuTemplate:
    name: str
    """A static one's own, or a digest of a custom one."""
    custom: dict[str, object] | None
    """The body of PUT /cpu-config."""
    hidden: frozenset[str]
    sets_model: bool

    def cpu_name(self) -> str:
        return f"{cpu.vendor() if self.sets_model else cpu.model()} with the CPU template {self.name}"

    def guest_processor(self) -> cpu.Processor:
        host = cpu.processor()
        visible = " ".join(flag for flag in host.flags.split() if flag not in self.hidden)
        return cpu.Processor(stepping="" if self.sets_model else host.stepping, flags=visible, kernel=host.kernel)


def load(setting: str) -> CpuTemplate:
    """Raises InvalidError unless guests can run with it on this host. It blocks."""
    if setting.startswith("/"):
        return _load_custom(Path(setting))
    visible, hosts = _STATIC[setting]
    if (here := f"{cpu.model()} stepping {cpu.processor().stepping}") not in hosts:
        hint = "name a custom template's file in firecracker.cpu_template"
        raise InvalidError(f"the CPU template {setting} is for {' or '.join(hosts)}, and this is {here}", hint=hint)
    return CpuTemplate(setting, None, frozenset(cpu.flags() - visible), sets_model=True)


def _load_custom(path: Path) -> CpuTemplate:
    hint = "correct firecracker.cpu_template"
    try:
        bits = _Custom.model_validate_json(text := path.read_bytes()).forced_bits()
    except OSError as error:
        raise InvalidError(f"cannot read the CPU template {path}: {error.strerror}", hint=hint) from error
    except ValidationError as error:
        problem = ": ".join(filter(None, (".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"])))
        raise InvalidError(f"{path} is not a CPU template: {problem}", hint=hint) from None
    forced = {flag: bits[place] for flag, place in cpu.CPUID_BITS.items() if place in bits}
    if missing := sorted({flag for flag, is_set in forced.items() if is_set} - cpu.flags()):
        raise InvalidError(
            f"the CPU template {path} shows guests {', '.join(missing)}, which this host lacks", hint=hint
        )
    digest = hashlib.sha256(json.dumps(custom := json.loads(text), sort_keys=True).encode()).hexdigest()
    hidden = frozenset(flag for flag, is_set in forced.items() if not is_set)
    return CpuTemplate(digest[:12], custom, hidden, all((*_SIGNATURE, bit) in bits for bit in _SIGNATURE_BITS))
