"""The table of templates by name and tag, which a cluster shares. Each team has names of its own."""

import itertools
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import astuple, replace
from sqlite3 import Connection
from typing import Any

from agentenv_host.plugin.callers import DEFAULT_TEAM, TEAM_PATTERN, current_caller, scoped, unscoped
from agentenv_host.plugin.errors import ConflictError, InvalidError
from agentenv_host.plugin.idempotency import Write
from agentenv_host.plugin.templates import Template, check_name, check_own, not_found, split_reference
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import Database
from agentenv_host.templates.spelling import nearest_reference

Changes = Mapping[str, Template | None]
"""By NAME:TAG, scoped to its team. None deletes it."""

CHANGED_AT_ONCE = 100
"""A cluster takes only so many in one transaction."""
NAMED_WITHIN_S = 60
"""A change that the cluster has not made by then has failed."""
_PUBLIC = "(public OR recipe IS NOT NULL)"
_FIND = """
    SELECT * FROM templates WHERE +name = ?1  -- the plus keeps SQLite from walking all the name's tags
    AND (name = ?1 AND tag = ?2 OR build_id = ?2 OR snapshot_id = (SELECT snapshot_id FROM jobs WHERE id = ?2))
    AND +{visible} ORDER BY tag = ?2 DESC, tag LIMIT 1
"""
_AS_OTHERS_SPELL_IT = "replace(ltrim(name, '~'), '~', '/') || ':' || tag"
_OTHERS_PUBLIC = f"""
    SELECT * FROM templates WHERE {_PUBLIC} AND team != ?1 AND created_at <= ?2
    AND (created_at, {_AS_OTHERS_SPELL_IT}) < (?2, ?3) ORDER BY created_at DESC, {_AS_OTHERS_SPELL_IT} DESC LIMIT ?4
"""
_UNNAMED = "cached_snapshots WHERE key GLOB 'naming *' AND used_at < ?"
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
        return next(iter(await self._visible(_FIND, *split_reference(reference))), None)

    async def get(self, reference: str, what: str = "template") -> Template:
        if template := await self.find(reference):
            return template
        raise not_found(reference, what, hint=await self.did_you_mean(reference))

    async def did_you_mean(self, reference: str) -> str | None:
        team = current_caller().team
        nearest = await self._database.run(lambda db: nearest_reference(db, reference, team), durable=False)
        return nearest and f"did you mean {nearest}?"

    async def tags(self, name: str) -> list[Template]:
        return await self._visible("SELECT * FROM templates WHERE name = ? AND {visible} ORDER BY tag", name)

    async def is_all_pulled(self, name: str) -> bool:
        query = "SELECT * FROM templates WHERE name = ? AND {visible} AND image IS NULL LIMIT 1"
        return not await self._visible(query, name)

    async def check_free_for_snapshot(self, reference: str) -> None:
        """An earlier snapshot gives its name up, as in E2B. An image does not."""
        check_name(reference, "snapshot")
        _check_replaceable(await self._own(reference), by_snapshot=True)

    async def check_free_for_image(self, reference: str) -> None:
        """An image replaces another, but nothing that cannot be made again in the same way."""
        _check_replaceable(await self._own(reference), by_snapshot=False)

    async def assign(self, template: Template, more_tags: Sequence[str] = (), also: Write = lambda _: None) -> None:
        """It checks again, since the name may have been taken while the template was being made.

        It becomes the caller's team's. A new build of a public template is public too, but a snapshot never is.
        """
        team, query = current_caller().team, f"SELECT * FROM templates WHERE name = ? AND {_PUBLIC} AND public LIMIT 1"
        public = not template.sandbox_id and bool(await self._select(query, [scoped(template.name)]))
        tagged = [replace(template, tag=tag, public=public, team=team) for tag in (template.tag, *more_tags)]

        def check(db: Connection) -> None:
            for each in () if template.recipe else tagged:
                for row in db.execute("SELECT * FROM templates WHERE name = ? AND tag = ?", (name, each.tag)):
                    _check_replaceable(_seen_by(team, row), by_snapshot=bool(template.sandbox_id))
            db.execute(_INHERIT_METADATA, (template.build_id, template.snapshot_id, template.sandbox_id))
            also(db)

        name = scoped(template.name)
        await self._change({_key(each): each for each in tagged}, check, is_own=bool(template.recipe))

    async def set_public(self, name: str, public: bool) -> Template:
        """For all its tags, of which one is returned."""
        if not (found := await self.tags(name)):
            raise not_found(name, hint="leave the tag out" if ":" in name else await self.did_you_mean(name))
        check_own(found[0])
        if any(each.sandbox_id or each.recipe for each in found):
            hint = "every team can use base; to share a snapshot, build a template from it"
            raise ConflictError(f"{name!r} is a snapshot, or the base template", hint=hint)
        changed = [replace(each, public=public) for each in found if each.public != public]
        for start in range(0, len(changed), CHANGED_AT_ONCE):
            changes = {_key(each): each for each in changed[start : start + CHANGED_AT_ONCE]}
            await self._change(changes, lambda _: None, is_own=False)
        return replace(found[0], public=public)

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
        check_own(found[0])
        for is_own in (False, True):
            if changes := {_key(each): None for each in found if bool(each.recipe) == is_own}:
                await self._change(changes, lambda _: None, is_own=is_own)

    async def shareable(self) -> Changes:
        """Of all teams."""
        query = "SELECT * FROM templates WHERE recipe IS NULL"
        found = await self._database.run(lambda db: [_seen_by(None, row) for row in db.execute(query)], durable=False)
        return {_key(each): each for each in found}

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

    async def drop_unnamed(self) -> float:
        """Lets go of the snapshots whose names never came back from the cluster. Returns when to call it again."""
        before, query = [time.time() - NAMED_WITHIN_S], f"SELECT 1 FROM {_UNNAMED}"
        if self._share and await self._database.run(lambda db: db.execute(query, before).fetchone(), durable=False):
            await self._share({})  # it returns only once this node has mirrored every earlier change
            await self._database.run(lambda db: db.execute(f"DELETE FROM {_UNNAMED}", before).close())
            self._catalog.changed.set()
        return NAMED_WITHIN_S / 4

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
        of_kind = "team = ?8 AND (sandbox_id IS NOT NULL) = ?1"
        indexed = "name = ?3" if reference else "sandbox_id = ?2" if sandbox_id else of_kind
        by_metadata = " AND ".join(has_pair.format(9 + 2 * n, 10 + 2 * n) for n in range(len(metadata)))
        query = f"""
            SELECT * FROM templates
            WHERE {by_metadata or indexed} AND (sandbox_id IS NULL) != ?1 AND (?2 IS NULL OR sandbox_id = ?2)
                AND (?3 IS NULL OR name = ?3) AND ?4 IN ('', tag) AND (created_at, name || ':' || tag) < (?5, ?6)
                AND +team = ?8
            ORDER BY created_at DESC, name || ':' || tag DESC LIMIT ?7
        """
        team, (at, last) = current_caller().team, after or (float("inf"), "")
        values = of_sandboxes, sandbox_id, scoped(name) if reference else None, tag, at, scoped(last), limit, team
        found = await self._select(query, (*values, *itertools.chain(*metadata.items())))
        if not of_sandboxes:
            found += await self._select(_OTHERS_PUBLIC, (team, at, last, limit))
        return sorted(found, key=lambda each: (each.created_at, each.reference), reverse=True)[:limit]

    async def metadata_of(self, snapshots: Sequence[Template]) -> list[dict[str, str]]:
        """What its sandbox had. Only the node that took a snapshot knows that."""
        query = "SELECT key, value FROM snapshot_metadata WHERE build_id = ?"
        return await self._database.run(
            lambda db: [dict(db.execute(query, (each.build_id,))) for each in snapshots], durable=False
        )

    async def _own(self, reference: str) -> Template | None:
        name, tag = split_reference(reference)
        return next(iter(await self._select(_FIND.format(visible="TRUE"), (scoped(name), tag))), None)

    async def _visible(self, query: str, name: str, *values: object) -> list[Template]:
        """Of the caller's team, or else public ones: the default team's, or those of the team in a TEAM/NAME."""
        team, (owner, _, rest) = current_caller().team, name.partition("/")
        places = [(scoped(name), "TRUE")]
        if team != DEFAULT_TEAM:
            places.append((scoped(name, DEFAULT_TEAM), _PUBLIC))
        if rest and owner != DEFAULT_TEAM and re.fullmatch(TEAM_PATTERN, owner):
            places.append((scoped(rest, owner), _PUBLIC))

        def look(db: Connection) -> list[Template]:
            found = (db.execute(query.format(visible=only), (key, *values)).fetchall() for key, only in places)
            return [_seen_by(team, row) for row in next(filter(None, found), ())]

        return await self._database.run(look, durable=False)

    async def _select(self, query: str, values: Sequence[object]) -> list[Template]:
        team = current_caller().team
        return await self._database.run(
            lambda db: [_seen_by(team, row) for row in db.execute(query, values)], durable=False
        )


def _key(template: Template) -> str:
    return scoped(template.reference, template.team)


def _seen_by(viewer: str | None, row: Sequence[Any]) -> Template:
    """With None, as its owner sees it."""
    key, *fields, public, _ = row
    name, team = unscoped(key)
    is_anothers = viewer not in (None, team)
    name = f"{team}/{name}" if is_anothers and team != DEFAULT_TEAM else name
    return replace(Template(name, *fields), public=bool(public) or is_anothers, team=team)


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
            name, *fields, team = astuple(template)
            db.execute("INSERT INTO templates VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (scoped(name, team), *fields))
    orphaned = "DELETE FROM cached_snapshots WHERE key = ?1 AND NOT EXISTS (SELECT 1 FROM templates WHERE source = ?1)"
    db.executemany(orphaned, sources)
