"""Keeps sealed secrets: in a folder of the home or, in a cluster, in the store that the nodes share.

The daemon reads only files. So in a cluster, the secrets that this node's VMs use are copied to the runtime folder.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.files import sync, write_whole
from agentenv_host.plugin.store import SnapshotStore
from agentenv_plugins.gateway.secret import Secret

FOLDER = "secrets"


def read_secret(folder: Path, locator: str) -> Secret | None:
    try:
        return Secret.model_validate_json((folder / locator).read_bytes())
    except FileNotFoundError:
        return None


class LocalSecrets:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """What the daemon reads."""

    async def get(self, locator: str) -> Secret | None:
        with host_failure("read the secret"):
            return await asyncio.to_thread(read_secret, self.folder, locator)

    async def locators(self) -> list[str]:
        return await asyncio.to_thread(lambda: sorted(path.name for path in self.folder.glob("[0-9a-f]*")))

    async def put(self, locator: str, secret: Secret | None) -> None:
        """Durably. None deletes it."""
        with host_failure("store the secret"):
            await asyncio.to_thread(self._write, locator, secret)

    async def provide(self, locators: Collection[str]) -> None:
        """Has the daemon see these as they are now."""

    async def withdraw_all_but(self, locators: Collection[str]) -> None:
        """The daemon needs no others."""

    def _write(self, locator: str, secret: Secret | None) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if secret:
            write_whole(self.folder / locator, secret.model_dump_json())
            sync(self.folder.parent)
        else:
            (self.folder / locator).unlink(missing_ok=True)
            sync(self.folder)


class SharedSecrets(LocalSecrets):
    def __init__(self, store: SnapshotStore, copies: Path) -> None:
        super().__init__(copies)
        self._store = store
        self._copying = defaultdict[str, asyncio.Lock](asyncio.Lock)
        """Or a slow read could replace a newer copy."""

    async def get(self, locator: str) -> Secret | None:
        found = await asyncio.to_thread(self._store.get, f"{FOLDER}/{locator}")
        return Secret.model_validate_json(found) if found else None

    async def locators(self) -> list[str]:
        return sorted(key.removeprefix(f"{FOLDER}/") for key in await asyncio.to_thread(self._store.keys, FOLDER))

    async def put(self, locator: str, secret: Secret | None) -> None:
        if secret:
            await asyncio.to_thread(self._store.put, f"{FOLDER}/{locator}", [secret.model_dump_json().encode()])
        else:
            await asyncio.to_thread(self._store.delete, f"{FOLDER}/{locator}")
        if locator in self._copying:
            await self.provide([locator])

    async def provide(self, locators: Collection[str]) -> None:
        for locator in locators:
            async with self._copying[locator]:
                if (secret := await self.get(locator)) != await super().get(locator):
                    await super().put(locator, secret)

    async def withdraw_all_but(self, locators: Collection[str]) -> None:
        for path in self.folder.glob("[0-9a-f]*"):  # on a tmpfs, and at once, so that `locators` still holds
            if path.name not in locators:
                path.unlink(missing_ok=True)
