"""Slots: the numbers that a VM's user, jail, network and devices are named by.

A slot is claimed before anything is made and freed after everything is gone, so the table lists all that a
crash can have left behind.
"""

from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from agentenv_host.plugin.errors import HOST_IS_FULL, CapacityError
from agentenv_host.plugin.jailer import MAX_SLOTS, ManagedJail
from agentenv_host.plugin.manifest import Platform
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.state.database import Database

_LOWEST_FREE = """
    SELECT min(candidate) FROM (SELECT 0 AS candidate UNION ALL SELECT number + 1 FROM slots)
    WHERE candidate NOT IN (SELECT number FROM slots)
"""


def unit_of(vm_id: str) -> str:
    return f"agentenv-vm-{vm_id}"


@dataclass(frozen=True)
class Slot:
    number: int
    vm_id: str
    """What its unit and its log lines are labelled with."""
    platform: Platform

    @property
    def unit(self) -> str:
        return unit_of(self.vm_id)


@dataclass
class VmResources:
    """A slot, with what it has been given so far."""

    slot: Slot
    namespace: Path
    egress: EgressPolicy | None = None
    blank_disk: Path | None = None
    jail: ManagedJail | None = None
    loaded_id: str | None = None
    """The snapshot that its VMM has loaded, and not yet run."""
    is_stale: bool = False
    """It has waited too long since loading that."""
    is_recorded: bool = True
    """Or else the table of slots still has the id of the slot's last VM."""


class SlotTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def claim(self, vm_id: str, platform: Platform) -> Slot:
        def insert(db: Connection) -> Slot:
            (number,) = db.execute(_LOWEST_FREE).fetchone()
            if number >= MAX_SLOTS:
                raise CapacityError(f"{HOST_IS_FULL}: {MAX_SLOTS}")
            db.execute("INSERT INTO slots VALUES (?, ?, ?)", (number, vm_id, platform.model_dump_json()))
            return Slot(number, vm_id, platform)

        return await self._database.run(insert, durable=False)

    async def reassign(self, slot: Slot) -> None:
        statement = "UPDATE slots SET sandbox_id = ?, platform = ? WHERE number = ?"
        values = slot.vm_id, slot.platform.model_dump_json(), slot.number
        await self._database.run(lambda db: db.execute(statement, values).close(), durable=False)

    async def free(self, slot: Slot) -> None:
        statement = "DELETE FROM slots WHERE number = ?"
        await self._database.run(lambda db: db.execute(statement, (slot.number,)).close(), durable=False)

    async def all(self) -> list[Slot]:
        rows = await self._database.run(lambda db: db.execute("SELECT * FROM slots").fetchall())
        return [Slot(number, owner, Platform.model_validate_json(platform)) for number, owner, platform in rows]
