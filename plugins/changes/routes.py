"""The routes that read the root disk of a sandbox or a snapshot, and that start a grader with part of it."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.disks import GuestDisk, GuestDisks, PlatformFile
from agentenv_host.plugin.errors import ConflictError, HostError, InvalidError, WorkloadError
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.plugin.sandbox_api import Connection
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.changes import bodies
from agentenv_plugins.changes.bodies import MAX_READ_BYTES, DiskEntry, FileChange
from agentenv_plugins.changes.grading import Graders
from agentenv_plugins.changes.platform_files import is_the_platforms, watched_paths
from agentenv_plugins.changes.reading import DiskReader


def _of_either(rest: str) -> tuple[str, str]:
    return "/sandboxes/{id}/" + rest, "/snapshots/{id:.+}/" + rest


def _is_of_a_sandbox(call: Call) -> bool:
    return call.request.path.startswith("/sandboxes/")


@dataclass(frozen=True)
class ChangesRoutes:
    guests: GuestDisks
    reader: DiskReader
    graders: Graders
    platform_files: Callable[[], Sequence[PlatformFile]]

    @operation("GET", *_of_either("changes"), status=200, access=Access.TEAM)
    async def changes(self, call: Call, query: bodies.ChangesQuery) -> list[FileChange]:
        """List what differs on its root disk from what it started from, or from the snapshot `since`."""
        files = self.platform_files()
        async with self._disk(call, query.exact_path()) as (disk, lease):
            start, watched = await self._start(call, disk, query.since, lease), watched_paths(disk.manifest, files)
            found = await self.reader.changes(start, disk.layers, query.exact_path(), watched, lease)
        found.sort(key=lambda change: change.path)
        return await in_own_thread(lambda: [FileChange.of(each) for each in found if not is_the_platforms(each, files)])

    @operation("GET", *_of_either("disk/entries"), status=200, access=Access.TEAM)
    async def entries(self, call: Call, query: bodies.PathQuery) -> list[DiskEntry]:
        """List a folder of its root disk, or describe any other file, without waking it."""
        async with self._disk(call, query.exact_path()) as (disk, lease):
            found = await self.reader.entries(disk.layers, query.exact_path(), lease)
        return await in_own_thread(lambda: list(map(DiskEntry.of, found)))

    @operation("GET", *_of_either("disk/file"), status=200, access=Access.TEAM)
    async def file(self, call: Call, query: bodies.FileQuery) -> bytes:
        """Read a file of its root disk without waking it."""
        length = MAX_READ_BYTES + 1 if query.length is None else query.length
        async with self._disk(call, query.exact_path()) as (disk, lease):
            content = await self.reader.read(disk.layers, query.exact_path(), query.offset, length, lease)
        if len(content) > MAX_READ_BYTES:
            raise InvalidError(f"the file has over {MAX_READ_BYTES >> 20} MiB", hint="read it by offset and length")
        return content

    @operation("POST", *_of_either("grade"), status=201, idempotent=True, access=Access.TEAM)
    async def grade(self, call: Call, body: bodies.Grade) -> Connection:
        """Start a fresh sandbox from the task's template, with this disk's `paths`, or all of it at `mountPath`."""
        if not (body.template_id or _is_of_a_sandbox(call)):
            raise InvalidError("to grade a snapshot, give the templateID of its task")
        async with self._disk(call, *(path.encode() for path in body.paths or ())) as (disk, lease):
            if disk.io_error:
                raise HostError(f"its disk says nothing about its work, since {disk.io_error}")
            if hidden := [d.mount_path for d in disk.manifest.drives if not d.read_only and body.names(d.mount_path)]:
                raise InvalidError(f"its drive at {hidden[0]!r} is among the paths", hint="only the root disk is read")
            return await self.graders.start(call.id, disk, body, lease)

    @asynccontextmanager
    async def _disk(self, call: Call, *paths: bytes) -> AsyncIterator[tuple[GuestDisk, Lease]]:
        async with self.guests.lease() as lease:
            disk = await (self.guests.of_sandbox if _is_of_a_sandbox(call) else self.guests.of_snapshot)(call.id, lease)
            for path in (PurePosixPath(each.decode(errors="replace")) for each in paths):
                if on := [drive.mount_path for drive in disk.manifest.drives if path.is_relative_to(drive.mount_path)]:
                    raise InvalidError(f"{str(path)!r} is on the drive at {on[0]!r}", hint="only the root disk is read")
            try:
                yield disk, lease
            except WorkloadError as error:
                message = f"cannot use the disk of {call.id}: {error.message}"
                if disk.io_error:
                    raise HostError(f"{message}; before that, {disk.io_error}") from error
                raise WorkloadError(message, hint=error.hint) from error

    async def _start(self, call: Call, disk: GuestDisk, since: str | None, lease: Lease) -> Layers:
        if since:
            try:
                return (await self.guests.of_snapshot(since, lease)).layers
            except WorkloadError as error:  # which is not this rollout's doing
                raise ConflictError(f"cannot read the disk of {since}: {error.message}") from error
        if _is_of_a_sandbox(call):
            return await self.guests.start_of(call.id, lease)
        if not (origin := disk.manifest.origin) or origin.unsynced_id:
            raise ConflictError(f"{call.id} does not keep the disk that it started from", hint="name one as `since`")
        return origin.disk
