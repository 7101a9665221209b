"""Keeps webhooks in the database. In a cluster those are copies of the ones in the snapshot store."""

import base64
import hashlib
import time
from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection

from cryptography.fernet import Fernet, InvalidToken
from pydantic import SecretStr

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.idempotency import Database
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.events import queue
from agentenv_plugins.events.schema import position_at
from agentenv_plugins.events.webhook import Webhook

FOLDER = "webhooks"
_KEY_HINT = "give every node the same events.key"


class LocalWebhooks:
    """Its callers take turns for each team."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def teams(self) -> set[str]:
        """Those that have any."""
        return await self.known_teams()

    async def known_teams(self) -> set[str]:
        rows = await self._database.run(lambda db: db.execute("SELECT team FROM webhooks").fetchall(), durable=False)
        return {team for (team,) in rows}

    async def known(self, team: str) -> list[Webhook]:
        """As this node last heard of them, oldest first."""
        return await self._database.run(lambda db: _select(db, "team = ?", team), durable=False)

    async def refresh(self, team: str) -> None:
        """Learns what other nodes have changed."""

    async def put(self, webhook: Webhook) -> None:
        await self._database.run(lambda db: _put(db, webhook, is_copy=False))

    async def delete(self, webhook: Webhook) -> None:
        await self._database.run(lambda db: db.execute("DELETE FROM webhooks WHERE id = ?", (webhook.id,)).close())


class SharedWebhooks(LocalWebhooks):
    def __init__(self, database: Database, store: SnapshotStore, key: SecretStr | None) -> None:
        super().__init__(database)
        self._store = store
        self._key = key

    async def teams(self) -> set[str]:
        keys = await in_own_thread(partial(self._store.keys, FOLDER))
        return await self.known_teams() | {bytes.fromhex(key.split("/")[1]).decode() for key in keys}

    async def refresh(self, team: str) -> None:
        from_before_it_joined = "team = ? AND NOT is_copy"
        for own in await self._database.run(lambda db: _select(db, from_before_it_joined, team), durable=False):
            await self.put(own)
        shared = await in_own_thread(partial(self._read, team))
        await self._database.run(lambda db: _mirror(db, team, shared), durable=False)

    async def put(self, webhook: Webhook) -> None:
        sealed = self._cipher().encrypt(webhook.model_dump_json().encode())
        await in_own_thread(partial(self._store.put, f"{_folder_of(webhook.team)}/{webhook.id}", [sealed]))
        await self._database.run(lambda db: _put(db, webhook, is_copy=True))

    async def delete(self, webhook: Webhook) -> None:
        await in_own_thread(partial(self._store.delete, f"{_folder_of(webhook.team)}/{webhook.id}"))
        await super().delete(webhook)

    def _read(self, team: str) -> list[Webhook]:
        found = filter(None, map(self._store.get, self._store.keys(_folder_of(team))))
        try:
            return [Webhook.model_validate_json(self._cipher().decrypt(sealed)) for sealed in found]
        except InvalidToken:
            raise ConflictError("the team's webhooks were encrypted with another key", hint=_KEY_HINT) from None

    def _cipher(self) -> Fernet:
        if not self._key:
            raise ConflictError("a cluster's webhooks need a key that the nodes share", hint=_KEY_HINT)
        derived = hashlib.sha256(b"agentenv webhooks 1 " + self._key.get_secret_value().encode()).digest()
        return Fernet(base64.urlsafe_b64encode(derived))


def _folder_of(team: str) -> str:
    return f"{FOLDER}/{team.encode().hex()}"  # a key may have no underscore


def _select(db: Connection, condition: str, value: str) -> list[Webhook]:
    rows = db.execute(f"SELECT record FROM webhooks WHERE {condition}", (value,))
    return sorted((Webhook.model_validate_json(record) for (record,) in rows), key=lambda each: each.created_at)


def _put(db: Connection, webhook: Webhook, *, is_copy: bool) -> None:
    for before in _select(db, "id = ?", webhook.id):
        queue.fill(db, before)  # or a type that it gains would bring old events with it
    # The position of an event and not a time, so that later ones are past it whatever the clocks say.
    last_before = "SELECT coalesce(max(position), 0) FROM events WHERE position < ?"
    start = webhook.enabled_at and db.execute(last_before, (position_at(webhook.enabled_at),)).fetchone()[0]
    statement = """
        INSERT INTO webhooks VALUES (?1, ?2, ?3, ?4, ?5)
        ON CONFLICT DO UPDATE SET record = ?3, is_copy = ?4, cursor = iif(?5 IS NULL, NULL, coalesce(cursor, ?5))
    """
    db.execute(statement, (webhook.id, webhook.team, webhook.model_dump_json(), is_copy, start))
    if webhook.enabled_at:  # the change may have mended it
        hasten = "UPDATE webhook_queue SET due_at = ?1 WHERE webhook_id = ?2 AND due_at > ?1"
        db.execute(hasten, (time.time(), webhook.id))
    else:
        db.execute("DELETE FROM webhook_queue WHERE webhook_id = ?", (webhook.id,))


def _mirror(db: Connection, team: str, shared: Sequence[Webhook]) -> None:
    copies = {each.id: each for each in _select(db, "team = ?", team)}
    for webhook in shared:
        if copies.pop(webhook.id, None) != webhook:
            _put(db, webhook, is_copy=True)
    db.executemany("DELETE FROM webhooks WHERE id = ?", [(webhook_id,) for webhook_id in copies])
