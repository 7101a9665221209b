"""A watch collects a directory's changes, as `FilesystemEvent` JSON, until its client takes them."""

import asyncio
import json
import os
from contextlib import suppress

from .entries import Describer, as_unicode
from .errors import Code, RequestError, explaining, for_client
from .watched_directory import Change, WatchedDirectory
from .worker import in_thread

MAX_BACKLOG_BYTES = 2 * 1024 * 1024


class Watch:
    """Owns a started `directory`. A thread exists only while there are events to read."""

    def __init__(self, directory: WatchedDirectory, include_entry: bool) -> None:
        self._directory = directory
        self._include_entry = include_entry
        self._backlog: list[bytes] = []
        self._backlog_bytes = 0
        self._failure: RequestError | None = None
        self._open = True
        self._turn = asyncio.Lock()  # Held while a thread uses the directory.
        self._wake = asyncio.Event()
        self._news = asyncio.Event()
        self._following = asyncio.create_task(self._follow())

    async def poll(self) -> list[bytes]:
        """Every event up to this moment that has not been taken yet."""
        await asyncio.shield(self._collect())
        return self._take()

    async def wait(self) -> list[bytes]:
        while not (events := self._take()):
            self._news.clear()
            await self._news.wait()
        return events

    def close(self) -> None:
        self._open = False
        self._wake.set()

    def _take(self) -> list[bytes]:
        events, self._backlog, self._backlog_bytes = self._backlog, [], 0
        if self._failure is not None and not events:
            raise RequestError(self._failure.code, self._failure.message)
        return events

    async def _follow(self) -> None:
        loop, inotify = asyncio.get_running_loop(), self._directory.inotify
        while self._open:
            loop.add_reader(inotify.fd, self._wake.set)
            await self._wake.wait()
            loop.remove_reader(inotify.fd)
            self._wake.clear()
            await self._collect()
        async with self._turn:
            await in_thread(inotify.close)  # The kernel waits for a grace period here.

    async def _collect(self) -> None:
        async with self._turn:
            if not self._open:
                return
            events: list[bytes] = []
            try:
                await in_thread(self._read_into, events, MAX_BACKLOG_BYTES - self._backlog_bytes)
            except Exception as error:
                self._failure = for_client(error)
                self.close()
            for event in events:
                # As inotify does, so that the number of events does not depend on when they were read.
                if self._backlog and self._backlog[-1] == event:
                    continue
                self._backlog.append(event)
                self._backlog_bytes += len(event)
            self._news.set()

    def _read_into(self, events: list[bytes], room_bytes: int) -> None:
        describer = Describer() if self._include_entry else None
        with explaining("watch", self._directory.path):
            for change in self._directory.changes():
                event = self._encode(change, describer)
                room_bytes -= len(event)
                if room_bytes < 0:
                    message = f"more than {MAX_BACKLOG_BYTES} bytes of events were waiting to be read; watch again"
                    raise RequestError(Code.DATA_LOSS, message)
                events.append(event)

    def _encode(self, change: Change, describer: Describer | None) -> bytes:
        event: dict[str, object] = {"name": as_unicode(change.name), "type": f"EVENT_TYPE_{change.kind}"}
        # After these two, whatever has the name is another file.
        if describer and change.kind not in ("REMOVE", "RENAME"):
            top = self._directory.path
            with suppress(FileNotFoundError, NotADirectoryError):
                event["entry"] = describer.describe(top if change.name == "." else os.path.join(top, change.name))
        return json.dumps(event, separators=(",", ":")).encode()
