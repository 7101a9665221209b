"""The watching methods of `filesystem.Filesystem`: one streams events, and three let a client poll for them."""

import asyncio
import os
from contextlib import ExitStack

from .accounts import find_account
from .connect import Call, Handler, Stream, server_stream, unary
from .errors import Code, RequestError, explaining
from .framing import frame, json_frame
from .watched_directory import WatchedDirectory
from .watches import Watch
from .worker import Worker

MAX_WATCHES = 64
KEEPALIVE = json_frame({"keepalive": {}})


class WatchService:
    def __init__(self) -> None:
        self._watches: dict[str, Watch] = {}

    def handlers(self) -> dict[str, Handler]:
        return {
            "/filesystem.Filesystem/WatchDir": server_stream(self._watch_dir, KEEPALIVE),
            "/filesystem.Filesystem/CreateWatcher": unary(self._create_watcher),
            "/filesystem.Filesystem/GetWatcherEvents": unary(self._get_watcher_events),
            "/filesystem.Filesystem/RemoveWatcher": unary(self._remove_watcher),
        }

    async def _watch_dir(self, call: Call, stream: Stream) -> None:
        watch_id = await self._open(call)
        try:
            async with asyncio.timeout(call.timeout_s):
                await stream.send(json_frame({"start": {}}))
                while True:
                    events = await self._watches[watch_id].wait()
                    await stream.send(b"".join(frame(b'{"filesystem":%b}' % event) for event in events))
        except TimeoutError:
            raise RequestError(Code.DEADLINE_EXCEEDED, "the watch reached its timeout") from None
        finally:
            self._watches.pop(watch_id).close()

    async def _create_watcher(self, call: Call) -> object:
        return {"watcherId": await self._open(call)}

    async def _get_watcher_events(self, call: Call) -> object:
        return b'{"events":[%b]}' % b",".join(await self._watches[self._known_id(call)].poll())

    async def _remove_watcher(self, call: Call) -> object:
        self._watches.pop(self._known_id(call)).close()
        return {}

    async def _open(self, call: Call) -> str:
        request = call.request
        path = find_account(call.user).resolve(request.optional("path", str) or "")
        include_entry = bool(request.optional("includeEntry", bool))
        with Worker() as worker, ExitStack() as undo, explaining("watch", path):
            directory = WatchedDirectory(path, recursive=bool(request.optional("recursive", bool)))
            undo.callback(worker.on_exit, directory.inotify.close)
            await worker.run(directory.start, bool(request.optional("allowNetworkMounts", bool)))
            if len(self._watches) >= MAX_WATCHES:
                raise RequestError(Code.RESOURCE_EXHAUSTED, f"{MAX_WATCHES} watches are open; stop one first")
            undo.pop_all()
        watch_id = os.urandom(16).hex()
        self._watches[watch_id] = Watch(directory, include_entry)
        return watch_id

    def _known_id(self, call: Call) -> str:
        watch_id = call.request.required("watcherId", str)
        if watch_id not in self._watches:
            raise RequestError(Code.NOT_FOUND, f"watcher {watch_id!r} not found")
        return watch_id
