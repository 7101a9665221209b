"""A process in a guest whose memory and files are known, so that a test can tell whether they survived."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx

PORT = 8000


def guest_request(host, sandbox_id, port=PORT, **headers):
    """Arguments for httpx that send a request through the proxy."""
    headers = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(port)} | headers
    return {"headers": headers, "timeout": 120 * host.scale, "trust_env": False}


@dataclass
class Keeper:
    host: object
    sandbox_id: str
    memory: list = field(default_factory=list)
    disk: list = field(default_factory=list)

    @classmethod
    def start(cls, host, sandbox):
        sandbox.files.write("/home/user/keeper.py", Path(__file__).with_name("keeper_in_guest.py").read_text())
        sandbox.commands.run("python3 -IS /home/user/keeper.py", user="root", timeout=0)
        return cls(host, sandbox.sandbox_id)

    def ask(self, path):
        return (
            httpx.get(f"{self.host.url}/{path}", **guest_request(self.host, self.sandbox_id)).raise_for_status().json()
        )

    def grow(self, memory_kib=0, disk_kib=0, *, sync=False):
        if memory_kib:
            self.memory.append(self.ask(f"grow_memory/{memory_kib}"))
        if disk_kib:
            self.disk.append(self.ask(f"grow_disk/{disk_kib}/{'sync' if sync else 'lazy'}"))

    def copy(self, sandbox_id=None):
        """What a sandbox made from this one, as it is now, must hold."""
        return replace(self, sandbox_id=sandbox_id or self.sandbox_id, memory=[*self.memory], disk=[*self.disk])

    def verify(self):
        assert self.ask("memory") == self.memory
        assert self.ask("disk") == self.disk
