"""The table of templates by name and tag, which a cluster shares."""

import itertools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import astuple, replace
from sqlite3 import Connection

from agentenv_host.plugin.errors import ConflictError, InvalidError
from agentenv_host.plugin.idempotency import Write
from agentenv_host.plugin.templates import Template, check_name, not_found, split_reference
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import Database
from agentenv_host.templates.spelling import nearest_reference

Changes = Mapping[str, Template | None]
"""By NAME:TAG. None deletes it."""

_INHERIT_METADATA = """
    INSERT OR IGNORE INTO snapshot_metadata SELECT ?1, substr(name, length('metadata.') + 1), value, ?2
    FROM sandbox_labels WHERE id = ?3 AND +name GLOB 'metadata.*' AND ?2 IS NOT NULL
"""


class TemplateNames:
    def __init__(self, database: Database, catalog: Catalog, share: Callable[[Changes], Awaitable[None]] | None = None):
        """With `share`, a change goes to the cluster, which then calls `mirror`. Only `base` stays the node's own."""
        self._database = database
        self._catalog = catalog
        self._share = share

    async def find(self, reference: str) -> Template | None:
        """The id of a build that made it will do for the tag."""
        query = """
            SELECT * FROM templates WHERE +name = ?1  -- the plus keeps SQLite from walking all the name's tags
            AND (name = ?1 AND tag = ?2 OR build_id = ?2 OR snapshot_id = (SELECT snapshot_id FROM jobs WHERE id = ?2))
            ORDER BY tag = ?2 DESC, tag LIMIT 1
        """
        return next(iter(await self._select(query, split_reference(reference))), None)

    async def get(self, reference: str, what: str = "template") -> Template:
        if template := await self.find(reference):
            return template
        raise not_found(reference, what, hint=await self.did_you_mean(reference))

    async def did_you_mean(self, reference: str) -> str | None:
        nearest = await self._database.run(lambda db: nearest_reference(db, reference), durable=False)
        return nearest and f"did you mean {nearest}?"

    async def tags(self, name: str) -> list[Template]:
        return await self._select("SELECT * FROM templates WHERE name = ? ORDER BY tag", (name,))

    async def is_all_pulled(self, name: str) -> bool:
        return not await self._select("SELECT * FROM templates WHERE name = ? AND image IS NULL LIMIT 1", (name,))

    async def check_free_for_snapshot(self, reference: str) -> None:
        """An earlier snapshot gives its name up, as in E2B. An image does not."""
        check_name(reference, "snapshot")
        _check_replaceable(await self.find(reference), by_snapshot=True)

    async def check_free_for_image(self, reference: str) -> None:
        """An image replaces another, but nothing that cannot be made again in the same way."""
        _check_replaceable(await self.find(reference), by_snapshot=False)

    async def assign(self, template: Template, more_tags: Sequence[str] = (), also: Write = lambda _: None) -> None:
        """It checks again, since the name may have been taken while the template was being made."""
        tagged = [replace(template, tag=tag) for tag in (template.tag, *more_tags)]

        def check(db: Connection) -> None:
            for each in () if template.recipe else tagged:
                for row in db.execute("SELECT * FROM templates WHERE name = ? AND tag = ?", (each.name, each.tag)):
                    _check_replaceable(Template(*row), by_snapshot=bool(template.sandbox_id))
            db.execute(_INHERIT_METADATA, (template.build_id, template.snapshot_id, template.sandbox_id))
            also(db)

        await self._change({each.reference: each for each in tagged}, check, is_own=bool(template.recipe))

    async def delete(self, reference: str) -> None:
        """Without a tag, every tag of the name goes. Sandboxes that came from it are not affected."""
        if reference.endswith(":"):
            raise InvalidError(f"the tag of {reference[:400]!r} is empty", hint="to delete every tag, drop the colon")
        name, tag = split_reference(reference, default_tag="")
        await self.delete_tags(name, [tag])

    async def delete_tags(self, name: str, tags: Sequence[str]) -> None:
        if not (found := [template for template in await self.tags(name) if {"", template.tag} & set(tags)]):
            reference = f"{name}:{','.join(tags)}".removesuffix(":")
            raise not_found(reference, hint=await self.did_you_mean(reference))
        for is_own in (False, True):
            if changes := {each.reference: None for each in found if bool(each.recipe) == is_own}:
                await self._change(changes, lambda _: None, is_own=is_own)

    async def shareable(self) -> list[Template]:
        return await self._select("SELECT * FROM templates WHERE recipe IS NULL", ())

    async def mirror(self, changes: Changes, *, complete: bool) -> None:
        """Of a template that has both a snapshot and a source, the snapshot is kept if it is this node's."""

        def as_held(db: Connection, template: Template) -> Template:
            is_here = db.execute("SELECT 1 FROM snapshots WHERE id = ?", (template.snapshot_id,)).fetchone()
            return replace(template, source=None) if is_here else replace(template, snapshot_id=None)

        def apply(db: Connection) -> None:
            query = "SELECT name || ':' || tag FROM templates WHERE recipe IS NULL"
            stale: Changes = {reference: None for (reference,) in db.execute(query)} if complete else {}
            wanted = {reference: template and as_held(db, template) for reference, template in changes.items()}
            _apply(db, {**stale, **wanted})
            arrived = [(template.snapshot_id,) for template in wanted.values() if template]
            db.executemany("DELETE FROM cached_snapshots WHERE key = 'naming ' || ?", arrived)

        await self._database.run(apply)
        self._catalog.changed.set()

    async def _change(self, changes: Changes, check: Callable[[Connection], None], *, is_own: bool) -> None:
        def check_and_apply(db: Connection) -> None:
            check(db)
            _apply(db, changes)

        def check_and_keep(db: Connection) -> None:
            """Should the agent die now, the name may still come back from the cluster."""
            check(db)
            named = [(each.snapshot_id, time.time()) for each in changes.values() if each and each.snapshot_id]
            db.executemany("REPLACE INTO cached_snapshots VALUES ('naming ' || ?1, ?1, NULL, ?2, 0)", named)

        if self._share and not is_own:
            await self._database.run(check_and_keep)
            await self._share(changes)
        else:
            await self._database.run(check_and_apply)
            self._catalog.changed.set()

    async def page(
        self,
        *,
        of_sandboxes: bool,
        after: tuple[float, str] | None,
        limit: int,
        sandbox_id: str | None = None,
        reference: str | None = None,
        metadata: Mapping[str, str] = {},
    ) -> list[Template]:
        """Snapshots or else images, newest first. `after` is the time and reference of the last one seen."""
        name, tag = split_reference(reference or "", default_tag="")
        has_pair = "build_id IN (SELECT build_id FROM snapshot_metadata WHERE key = ?{} AND value = ?{})"
        indexed = "name = ?3" if reference else "sandbox_id = ?2" if sandbox_id else "(sandbox_id IS NOT NULL) = ?1"
        by_metadata = " AND ".join(has_pair.format(8 + 2 * n, 9 + 2 * n) for n in range(len(metadata)))
        query = f"""
            SELECT * FROM templates
            WHERE {by_metadata or indexed} AND (sandbox_id IS NULL) != ?1 AND (?2 IS NULL OR sandbox_id = ?2)
                AND (?3 IS NULL OR name = ?3) AND ?4 IN ('', tag) AND (created_at, name || ':' || tag) < (?5, ?6)
            ORDER BY created_at DESC, name || ':' || tag DESC LIMIT ?7
        """
        values = of_sandboxes, sandbox_id, name if reference else None, tag, *(after or (float("inf"), "")), limit
        return await self._select(query, (*values, *itertools.chain(*metadata.items())))

    async def metadata_of(self, snapshots: Sequence[Template]) -> list[dict[str, str]]:
        """What its sandbox had. Only the node that took a snapshot knows that."""
        query = "SELECT key, value FROM snapshot_metadata WHERE build_id = ?"
        return await self._database.run(
            lambda db: [dict(db.execute(query, (each.build_id,))) for each in snapshots], durable=False
        )

    async def _select(self, query: str, values: Sequence[object]) -> list[Template]:
        return await self._database.run(lambda db: [Template(*row) for row in db.execute(query, values)], durable=False)


def _check_replaceable(existing: Template | None, *, by_snapshot: bool) -> None:
    if existing and by_snapshot and not existing.sandbox_id:
        raise ConflictError(f"{existing.short_reference!r} is the name of an image", hint="choose another")
    if existing and not by_snapshot and (existing.sandbox_id or existing.recipe):
        message = f"{existing.short_reference!r} is a snapshot, or the base template"
        raise ConflictError(message, hint="choose another name")


def _apply(db: Connection, changes: Changes) -> None:
    """Also evicts what was fetched for a name, and is left without one."""
    sources = []
    for reference, template in changes.items():
        statement = "DELETE FROM templates WHERE name = ? AND tag = ? RETURNING source"
        sources += db.execute(statement, split_reference(reference)).fetchall()
        if template:
            db.execute("INSERT INTO templates VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(template))
    orphaned = "DELETE FROM cached_snapshots WHERE key = ?1 AND NOT EXISTS (SELECT 1 FROM templates WHERE source = ?1)"
    db.executemany(orphaned, sources)
