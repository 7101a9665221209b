"""What sandboxes and snapshots hold, read from their guests or else from their layers."""

from typing import NamedTuple

from tests.orchestration.in_memory.blocks import PAGES
from tests.orchestration.in_memory.guest import BOOTED_MEMORY


class Contents(NamedTuple):
    memory: tuple[int, ...] | None
    disk: tuple[int, ...]
    disk_mib: int
    drives: tuple[tuple[str, bool, tuple[int, ...]], ...]
    """The path of each, whether it is read-only, and what it holds."""

    def captured(self, *, memory):
        return self if memory else self._replace(memory=None)

    def started(self, *, boot=False):
        return self._replace(memory=BOOTED_MEMORY) if boot or not self.memory else self


class Seen(NamedTuple):
    state: str
    contents: Contents | None


GONE = Seen("gone", None)


class View(NamedTuple):
    sandboxes: dict[str, Seen]
    templates: dict[str, Contents]


def write(sim, sandbox_id, page=None):
    """Has a running guest write a value that none has written before. Returns what it then holds."""
    guest, value = sim.vmm_of(sandbox_id).guest, next(sim.host.numbers)
    guest.write(value % PAGES if page is None else page, value)
    return contents_of(sim, sandbox_id)


def contents_of(sim, sandbox_id):
    """Of its running guest."""
    guest = sim.vmm_of(sandbox_id).guest
    (_, _, root), *drives = guest.mounted()
    return Contents(tuple(guest.memory), root, guest.root_mib, tuple(drives))


def view(sim):
    image_of = sim.storage.image_of

    async def stored(snapshot_id):
        manifest = await sim.agent.catalog.peek(snapshot_id)
        memory, root = manifest.memory and image_of(manifest.memory_layers).values(), image_of(manifest.disk)
        drives = tuple((each.mount_path, each.read_only, image_of(each.disk).values()) for each in manifest.drives)
        return Contents(memory, root.values(), root.mib, drives)

    async def seen(record):
        has_vm = record.slot is not None
        return Seen(str(record.state), contents_of(sim, record.id) if has_vm else await stored(record.snapshot_id))

    async def look():
        templates = sim.database.execute("SELECT name, snapshot_id FROM templates ORDER BY name").fetchall()
        return View(
            {record.id: await seen(record) for record in sim.records().values()},
            {name: await stored(snapshot_id) for name, snapshot_id in templates},
        )

    return sim.run(look)


def snapshot_names(sim):
    return [name for (name,) in sim.database.execute("SELECT name FROM templates WHERE recipe IS NULL ORDER BY name")]
