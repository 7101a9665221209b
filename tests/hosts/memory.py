"""The memory that a host spends on sandboxes."""

import json
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
_SCRIPT = Path(__file__).with_name("memory_on_host.py").read_text()


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    vmms: list[dict[str, int]]
    daemons: int
    """With the agent, and the VMMs that wait in its pool."""
    cache: dict[str, int]
    others: list[int]

    @classmethod
    def of(cls, host, *other_files):
        arguments = host.home, host.runtime, host.agent_pid(), " ".join(host.states()), *other_files
        return cls(**json.loads(host.run("python3", "-IS", "-c", _SCRIPT, *arguments)))

    def in_vmms(self, part):
        """guest, tables or emulator."""
        return sum(vmm[part] for vmm in self.vmms)

    @property
    def total(self):
        """All but the emulator's own."""
        return self.in_vmms("guest") + self.in_vmms("tables") + self.daemons + sum(self.cache.values())
