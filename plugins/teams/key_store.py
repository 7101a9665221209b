"""Keeps the keys in memory and in the home, and merges them with those that a cluster shares.

So a request needs no I/O, and a node that cannot reach etcd still knows the keys that it knew.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from agentenv_host.plugin.errors import ConflictError, DamagedError, UnavailableError, host_failure
from agentenv_host.plugin.files import write_whole
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.tasks import uninterrupted
from agentenv_plugins.teams.keys import PREFIX, Key, KeyTable, digest_of

FILE = "team_keys.json"
SHARED_NAME = "teams/keys"
MAX_SHARED_BYTES = 1 << 20
"""About 3,500 keys. They are one value in etcd, which takes 1.5 MiB."""


class KeyStore:
    def __init__(self, home: Path, nodes: Nodes | None) -> None:
        self._path = home / FILE
        self._nodes = nodes
        self._table = self._saved = KeyTable()
        self._shared_text: str | None = None
        """The cluster's value, when it last had all of `_table`."""
        self._refreshed_at = 0.0
        self._lock = asyncio.Lock()

    @property
    def keys(self) -> Mapping[str, Key]:
        return self._table.keys

    async def load(self) -> None:
        try:
            with host_failure("read the teams' keys"), suppress(FileNotFoundError):
                self._table = self._saved = KeyTable.model_validate_json(await asyncio.to_thread(self._path.read_bytes))
        except ValidationError:
            hint = "restore it from a backup, or delete it and make new keys"
            raise DamagedError(f"{self._path} is damaged", hint=hint) from None

    async def find(self, secret: str) -> Key | None:
        """Another node may have made it a moment ago."""
        if (digest := digest_of(secret)) not in self.keys and secret.startswith(PREFIX):
            with suppress(UnavailableError):  # while etcd is out of reach, no node can make one
                await self.refresh()
        return self.keys.get(digest)

    async def refresh(self) -> None:
        """Calls that wait together share one read."""
        asked_at = time.monotonic()
        async with self._lock:
            if self._nodes and self._refreshed_at <= asked_at:
                self._refreshed_at = time.monotonic()
                await self._merge({})

    async def put(self, digest: str, key: Key) -> None:
        """Durably, and to the end even if its caller leaves."""

        async def work() -> None:
            async with self._lock:
                size = len(self._table.model_dump_json().encode())
                if digest not in self.keys and size > MAX_SHARED_BYTES:
                    hint = "for so many, use the hook agentenv_access with your own authentication"
                    raise ConflictError(f"there are {len(self.keys)} keys, which is as many as fit", hint=hint)
                await self._merge({digest: key})

        await uninterrupted(work())

    async def _merge(self, changes: Mapping[str, Key]) -> None:
        table, text = self._table.merged(changes), None
        while self._nodes:
            text = await self._nodes.read(SHARED_NAME)
            if not changes and text == self._shared_text and (text or not table.keys):
                return
            shared = KeyTable.model_validate_json(text or "{}")
            table = shared.merged(table.keys)
            old, text = text, text if table is shared else table.model_dump_json()
            if table is shared or await self._nodes.swap(SHARED_NAME, old, text, None):
                self._table = table  # a revocation holds even if the disk is full
                break
        if table != self._saved:
            with host_failure("store the teams' keys"):
                await asyncio.to_thread(write_whole, self._path, table.model_dump_json())
        self._table, self._saved, self._shared_text = table, table, text
