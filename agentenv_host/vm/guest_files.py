"""The kernel, initramfs and tools drive that this home boots new VMs with."""

from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.storage import Layer, Layers
from agentenv_host.state.database import Database

VERSION_FILE, VERSION = "version", 2
"""Beside the kernel. The first release wrote none."""


@dataclass(frozen=True)
class Guest:
    digest: str
    kernel: Path
    initramfs: Path
    tools: Layers
    takes_disks: bool
    """Its envd mounts the root disk, when it is greeted. In the first release the init script did."""


class GuestStore:
    """Only a boot needs these. A snapshot has its kernel in its memory, and pins its own tools drive."""

    def __init__(self, home: Path, database: Database) -> None:
        self.folder = home / "guest"
        self._database = database
        self._guest: Guest | None = None

    async def find(self) -> Guest | None:
        if not self._guest and (
            row := await self._database.run(lambda db: db.execute("SELECT * FROM guest").fetchone())
        ):
            digest, *tools = row
            kernel, initramfs, version = (self.folder / digest / name for name in ("kernel", "initramfs", VERSION_FILE))
            self._guest = Guest(digest, kernel, initramfs, (Layer(*tools),), version.exists())
        return self._guest

    async def get(self) -> Guest:
        if guest := await self.find():
            return guest
        raise HostError("this home has no guest kernel", hint="run agentenv setup")

    async def replace(self, digest: str, tools: Layer) -> None:
        """Call once the files are in `folder / digest`."""

        def record(db: Connection) -> None:
            db.execute("DELETE FROM guest")
            db.execute("INSERT INTO guest VALUES (?, ?, ?)", (digest, tools.id, tools.stored_bytes))
            db.execute(
                "DELETE FROM cached_snapshots WHERE image_id IS NOT NULL OR key GLOB 'guest *'"
            )  # the old guest's

        await self._database.run(record)
        self._guest = None
