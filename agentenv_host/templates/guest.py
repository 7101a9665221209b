"""The kernel, initramfs and tools drive that this home boots new VMs with."""

import asyncio
import shutil
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from agentenv_host.database import Database
from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.files import sync
from agentenv_host.plugin.storage import Layer, Layers


@dataclass(frozen=True)
class Guest:
    digest: str
    kernel: Path
    initramfs: Path
    tools: Layers


class GuestStore:
    """Only a boot needs these. A snapshot has its kernel in its memory, and pins its own tools drive."""

    def __init__(self, home: Path, database: Database) -> None:
        self._folder = home / "guest"
        self._database = database

    async def find(self) -> Guest | None:
        row = await self._database.run(lambda db: db.execute("SELECT * FROM guest").fetchone())
        if row is None:
            return None
        digest, *tools = row
        return Guest(digest, self._folder / digest / "kernel", self._folder / digest / "initramfs", (Layer(*tools),))

    async def get(self) -> Guest:
        if guest := await self.find():
            return guest
        raise HostError("this home has no guest kernel", hint="run agentenv setup")

    async def install(self, digest: str, kernel: Path, initramfs: Path, tools: Layer) -> None:
        def record(db: Connection) -> None:
            db.execute("DELETE FROM guest")
            db.execute("INSERT INTO guest VALUES (?, ?, ?)", (digest, tools.id, tools.stored_bytes))
            db.execute("DELETE FROM cached_snapshots WHERE image_id IS NOT NULL")  # they run the old guest

        with host_failure("install the guest's files"):
            await asyncio.to_thread(_copy_in, self._folder / digest, {"kernel": kernel, "initramfs": initramfs})
            await self._database.run(record)
            for folder in self._folder.iterdir():
                if folder.name != digest:
                    await asyncio.to_thread(shutil.rmtree, folder)


def _copy_in(folder: Path, files: dict[str, Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in files.items():
        shutil.copyfile(source, folder / name)
        (folder / name).chmod(0o444)  # a VMM's user owns nothing
    for path in (*folder.iterdir(), folder, folder.parent):
        sync(path)
