"""The routes under /volumecontent, which take a volume's own token rather than an API key."""

import asyncio
import hmac
import logging
import posixpath
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, Self

from aiohttp import web
from pydantic import AfterValidator, BaseModel, Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import AgentenvError, InvalidError, UnauthorizedError
from agentenv_host.plugin.file_tree import Attributes, Status
from agentenv_host.plugin.operations import BINARY, Body, Call, Reply, Text, moment, operation
from agentenv_plugins.volumes.contents import Contents
from agentenv_plugins.volumes.records import Volume
from agentenv_plugins.volumes.store import VolumeStore

log = logging.getLogger(__name__)

IDLE_S = 60
"""A transfer that stalls for this long is ended, since other requests may be waiting for it."""
DEFAULT_OWNER, FILE_MODE, DIRECTORY_MODE = 9090, 0o666, 0o777
_TYPES: dict[int, Literal["file", "directory", "symlink"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}

_Owner = Annotated[int, Field(ge=0, lt=(1 << 32) - 1)]
_Mode = Annotated[int, Field(ge=0, le=0o7777)]


def _normalised(path: str) -> str:
    if len(encoded := posixpath.normpath("/" + path.lstrip("/")).encode()) > 4095:
        raise ValueError("it may have 4,095 bytes")
    if any(len(name) > 255 for name in encoded.split(b"/")):
        raise ValueError("a name may have 255 bytes")
    return encoded.decode()


class VolumePath(BaseModel):
    path: Annotated[Text, AfterValidator(_normalised)]


class VolumeListing(VolumePath):
    depth: int = Field(default=1, ge=1, le=10)


class NewVolumePath(VolumePath):
    uid: _Owner = DEFAULT_OWNER
    gid: _Owner = DEFAULT_OWNER
    mode: _Mode | None = None
    force: bool = False

    def attributes(self, usual_mode: int) -> Attributes:
        return Attributes(self.uid, self.gid, usual_mode if self.mode is None else self.mode)


class VolumeAttributes(Body):
    uid: _Owner | None = None
    gid: _Owner | None = None
    mode: _Mode | None = None


class VolumeEntry(Reply):
    name: str
    type: Literal["file", "directory", "symlink", "unknown"]
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: datetime
    mtime: datetime
    ctime: datetime
    target: str | None = None

    @classmethod
    def of(cls, status: Status) -> Self:
        path, times_ns = status.path.decode(errors="replace"), (status.atime_ns, status.mtime_ns, status.ctime_ns)
        atime, mtime, ctime = (moment(each / 1e9) for each in times_ns)
        entry = cls(
            name=posixpath.basename(path) or "/",
            type=_TYPES.get(stat.S_IFMT(status.mode), "unknown"),
            path=path,
            size=status.size,
            mode=stat.S_IMODE(status.mode),
            uid=status.uid,
            gid=status.gid,
            atime=atime,
            mtime=mtime,
            ctime=ctime,
        )
        if status.target:
            entry.target = status.target.decode(errors="replace")
        return entry


@dataclass(frozen=True)
class ContentRoutes:
    _store: VolumeStore
    _contents: Contents
    _check_storage: Callable[[str], Awaitable[None]]
    _timeout_scale: float

    @operation("GET", "/volumecontent/{id}/path", status=200, access=Access.OPEN)
    async def status(self, call: Call, query: VolumePath) -> VolumeEntry:
        """Describe a file, a directory or a link."""
        async with self._contents.reading(await self._volume(call)) as files:
            return VolumeEntry.of(await files.status(query.path))

    @operation("PATCH", "/volumecontent/{id}/path", status=200, access=Access.OPEN)
    async def change(self, call: Call, query: VolumePath, body: VolumeAttributes) -> VolumeEntry:
        """Change its owner or its mode."""
        volume, attributes = await self._volume(call), Attributes(body.uid, body.gid, body.mode)
        return VolumeEntry.of(await self._contents.edit(volume, lambda files: files.change(query.path, attributes)))

    @operation("DELETE", "/volumecontent/{id}/path", status=204, access=Access.OPEN)
    async def remove(self, call: Call, query: VolumePath) -> None:
        """Delete it, and all that is under it."""
        volume = await self._volume(call)
        if query.path == "/":
            raise InvalidError("a volume's root cannot be deleted")
        await self._contents.edit(volume, lambda files: files.remove(query.path))

    @operation("GET", "/volumecontent/{id}/dir", status=200, access=Access.OPEN)
    async def entries(self, call: Call, query: VolumeListing) -> list[VolumeEntry]:
        """List a directory, and those under it down to `depth`."""
        async with self._contents.reading(await self._volume(call)) as files:
            found = await files.entries(query.path, query.depth)
        return await asyncio.to_thread(lambda: list(map(VolumeEntry.of, sorted(found, key=lambda each: each.path))))

    @operation("POST", "/volumecontent/{id}/dir", status=201, access=Access.OPEN)
    async def make_directory(self, call: Call, query: NewVolumePath) -> VolumeEntry:
        """Make a directory. `force` makes its parents, and accepts one that exists."""
        volume, attributes = await self._volume(call), query.attributes(DIRECTORY_MODE)
        await self._check_storage(volume.team)
        made = self._contents.edit(
            volume, lambda files: files.make_directory(query.path, attributes, force=query.force)
        )
        return VolumeEntry.of(await made)

    @operation("PUT", "/volumecontent/{id}/file", status=201, access=Access.OPEN)
    async def write(self, call: Call, query: NewVolumePath) -> VolumeEntry:
        """Store the request's body as a file. `force` makes its parents, and replaces a file."""
        volume, attributes, body = await self._volume(call), query.attributes(FILE_MODE), self._chunks(call.request)
        await self._check_storage(volume.team)
        written = self._contents.edit(
            volume, lambda files: files.write(query.path, body, attributes, force=query.force)
        )
        return VolumeEntry.of(await written)

    @operation("GET", "/volumecontent/{id}/file", status=200, access=Access.OPEN)
    async def read(self, call: Call, query: VolumePath) -> web.StreamResponse:
        """Download a file."""
        response = web.StreamResponse(headers={"Content-Type": BINARY})
        async with (
            self._contents.reading(await self._volume(call)) as files,
            aclosing(files.read(query.path)) as chunks,
        ):
            chunk = await anext(chunks, None)  # so that most failures still get their status
            try:
                await response.prepare(call.request)
                while chunk is not None:
                    await asyncio.wait_for(response.write(chunk), IDLE_S * self._timeout_scale)
                    chunk = await anext(chunks, None)
            except (AgentenvError, OSError) as error:
                log.warning("a download from volume %s was cut short: %r", call.id, error)
                if call.request.transport:  # or the client would take a part for the whole
                    call.request.transport.abort()
        return response

    async def _chunks(self, request: web.Request) -> AsyncIterator[bytes]:
        try:
            while chunk := await asyncio.wait_for(request.content.readany(), IDLE_S * self._timeout_scale):
                yield chunk
        except (OSError, web.RequestPayloadError) as error:
            raise InvalidError("the upload stalled, or was cut short") from error

    async def _volume(self, call: Call) -> Volume:
        scheme, _, token = call.request.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer" or not token:
            raise UnauthorizedError("the volume's token is missing", hint="send it as Authorization: Bearer TOKEN")
        volume = await self._store.get(call.id)
        if not hmac.compare_digest(token.encode(errors="surrogateescape"), volume.token.encode()):
            raise UnauthorizedError("that is not the volume's token")
        return volume
