"""Templates by name. A template is a name and a tag for a snapshot: of an image, or of a sandbox."""

import re
import time
from dataclasses import dataclass
from sqlite3 import Connection

from agentenv_host.database import Database
from agentenv_host.plugin.errors import ConflictError, InvalidError, NotFoundError
from agentenv_host.snapshots.catalog import Catalog

DEFAULT_TAG = "default"
BASE = "base"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,127}(:[A-Za-z0-9][A-Za-z0-9._-]{0,63})?")


@dataclass(frozen=True)
class Template:
    name: str
    tag: str
    snapshot_id: str
    sandbox_id: str | None
    """What it was captured from. None for an image."""
    recipe: str | None
    created_at: float

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.tag}"


def split_reference(reference: str) -> tuple[str, str]:
    name, _, tag = reference.partition(":")
    return name, tag or DEFAULT_TAG


class TemplateNames:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog

    async def find(self, reference: str) -> Template | None:
        return await self._database.run(lambda db: _find(db, reference))

    async def get(self, reference: str) -> Template:
        if template := await self.find(reference):
            return template
        hint = "run agentenv setup" if split_reference(reference) == (BASE, DEFAULT_TAG) else None
        raise NotFoundError(f"template {reference!r} not found", hint=hint)

    async def check_free_for_snapshot(self, reference: str) -> None:
        """An earlier snapshot gives its name up, as in E2B. An image does not."""
        if not _NAME.fullmatch(reference):
            hint = "use NAME or NAME:TAG, of letters, digits and . _ -, in at most 128 and 64 characters"
            raise InvalidError(f"{reference[:200]!r} cannot name a snapshot", hint=hint)
        if (existing := await self.find(reference)) and not existing.sandbox_id:
            raise ConflictError(f"{reference!r} is the name of an image", hint="choose another")

    async def assign(
        self, reference: str, snapshot_id: str, *, sandbox_id: str | None = None, recipe: str | None = None
    ) -> Template:
        template = Template(*split_reference(reference), snapshot_id, sandbox_id, recipe, time.time())
        statement = "REPLACE INTO templates VALUES (?, ?, ?, ?, ?, ?)"
        await self._database.run(lambda db: db.execute(statement, tuple(vars(template).values())).close())
        return template

    async def delete(self, reference: str) -> None:
        """Without a tag, every tag of the name goes. Sandboxes that came from it are not affected."""
        name, _, tag = reference.partition(":")
        statement = "DELETE FROM templates WHERE name = :name AND :tag IN ('', tag)"
        if not await self._database.run(lambda db: db.execute(statement, {"name": name, "tag": tag}).rowcount):
            raise NotFoundError(f"template {reference!r} not found")
        self._catalog.changed.set()

    async def snapshots(
        self, *, sandbox_id: str | None, reference: str | None, after: tuple[float, str] | None, limit: int
    ) -> list[Template]:
        """Those captured from sandboxes, newest first. `after` is the time and reference of the last seen."""
        name, _, tag = (reference or "").partition(":")
        query = """
            SELECT * FROM templates
            WHERE sandbox_id = coalesce(:sandbox, sandbox_id) AND :name IN ('', name) AND :tag IN ('', tag)
                AND (:time IS NULL OR (created_at, name || ':' || tag) < (:time, :last))
            ORDER BY created_at DESC, name || ':' || tag DESC LIMIT :limit
        """
        created_at, last = after or (None, None)
        values = {
            "sandbox": sandbox_id,
            "name": name,
            "tag": tag,
            "time": created_at,
            "last": last,
            "limit": limit,
        }
        return await self._database.run(lambda db: [Template(*row) for row in db.execute(query, values)])


def _find(db: Connection, reference: str) -> Template | None:
    row = db.execute("SELECT * FROM templates WHERE name = ? AND tag = ?", split_reference(reference)).fetchone()
    return Template(*row) if row else None
