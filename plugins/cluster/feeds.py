"""Follows a range of etcd's keys: one scan, and then a watch that goes on from there on any member."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Protocol

from agentenv_plugins.cluster.etcd import CompactedError, Etcd, Item, Range
from agentenv_plugins.cluster.etcd_members import MemberError

RETRY_S = 0.05


class Apply(Protocol):
    def __call__(self, items: Sequence[Item], *, complete: bool) -> Awaitable[None]:
        """If `complete`, the range has no other keys. The same changes may come again."""


class Feed:
    def __init__(self, client: Etcd, keys: Range, apply: Apply) -> None:
        self._client = client
        self._keys = keys
        self._apply = apply
        self._progress = asyncio.Condition()
        self.revision = 0
        """Up to which every change has been applied."""

    async def load(self) -> None:
        revision = await self._client.revision(self._keys.start)
        await self._apply([item async for item in self._client.scan(self._keys, revision)], complete=True)
        await self._advance(revision)

    async def follow(self, check: Callable[[], Awaitable[None]]) -> None:
        """Until etcd is out of reach. `check` raises if it has come back as another, whose revisions mean nothing."""
        while True:
            try:
                with suppress(MemberError):
                    await self._watch()
                await asyncio.sleep(RETRY_S)
                await check()
            except CompactedError:
                await self.load()

    async def wait_for(self, revision: int) -> None:
        async with self._progress:
            await self._progress.wait_for(lambda: self.revision >= revision)

    async def _watch(self) -> None:
        async with aclosing(self._client.watch(self._keys, self.revision)) as changes:
            async for items, revision in changes:
                if items:
                    await self._apply(items, complete=False)
                await self._advance(max(revision, self.revision))

    async def _advance(self, revision: int) -> None:
        async with self._progress:
            self.revision = revision
            self._progress.notify_all()
