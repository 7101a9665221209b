"""Starts a grader: a fresh sandbox from the task's template, which gets the rollout's files and nothing else of it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import Base64Bytes, TypeAdapter, ValidationError

from agentenv_host.plugin.disks import GuestDisk, GuestDisks
from agentenv_host.plugin.errors import (
    ConflictError,
    GuestError,
    HostError,
    InvalidError,
    NotFoundError,
    WorkloadError,
    host_failure,
)
from agentenv_host.plugin.filesystem_reader import PatchStep
from agentenv_host.plugin.sandbox_api import Connection, Sandboxes
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.plugin.startup import Envd
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.changes.bodies import Grade
from agentenv_plugins.changes.reading import DiskReader

BATCH_STEPS, BATCH_BYTES = 300, 1 << 20
"""Little enough for envd to answer before it counts as silent."""
_NAME_IT = "give the templateID to grade in"
_ROOTS = TypeAdapter(list[Base64Bytes])


@dataclass(frozen=True)
class Graders:
    _sandboxes: Sandboxes
    _guests: GuestDisks
    _reader: DiskReader
    _scratch: Path

    async def start(self, rollout: str, disk: GuestDisk, body: Grade, lease: Lease) -> Connection:
        """If anything fails, no grader is left."""
        template, version = body.template_id, None
        if not template:
            template = (await self._sandboxes.get(rollout)).template
            if not (version := await self._guests.template_version(rollout)):
                raise ConflictError("an older guest does not keep which build it started from", hint=_NAME_IT)
        attached = await self._reader.mountable(disk.layers, lease) if body.mount_path else ()
        grader = await self._create(rollout, template, body, attached)
        try:
            if version and version != await self._guests.template_version(grader.sandbox_id):
                raise ConflictError(f"{template!r} has been replaced since {rollout} started from it", hint=_NAME_IT)
            if body.paths:
                await self._bring(grader.sandbox_id, disk.layers, body.paths, lease)
        except BaseException:
            with suppress(NotFoundError):
                await self._sandboxes.kill(grader.sandbox_id)
            raise
        return grader

    async def _create(self, rollout: str, template: str, body: Grade, attached: Layers) -> Connection:
        drive = {"driveID": "rollout", "source": {"image": rollout}, "mountPath": body.mount_path, "readOnly": True}
        drives = [*(body.attached_drives or ()), *([drive] if attached else ())]
        fields = (body.model_extra or {}) | {"templateID": template, "attachedDrives": drives}
        try:
            return await self._sandboxes.create(fields, disks={rollout: attached} if attached else {})
        except NotFoundError as error:
            if body.template_id:
                raise
            raise ConflictError(f"cannot start what {rollout} started from: {error.message}", hint=_NAME_IT) from error
        except InvalidError as error:
            if attached and "cannot mount the drive" in error.message and not body.attached_drives:
                raise WorkloadError(f"its filesystem is corrupt: {error.message}") from error
            raise

    async def _bring(self, grader_id: str, disk: Layers, paths: Sequence[str], lease: Lease) -> None:
        """It is the grader that says where the paths lead, so no link of the rollout's has any part in that."""
        envd = self._sandboxes.envd(grader_id)
        roots, start = await _resolve(envd, paths), await self._guests.start_of(grader_id, lease)
        with host_failure("copy the rollout's files"), tempfile.TemporaryFile(dir=self._scratch) as patch:
            await self._reader.write_patch(start, disk, roots, patch, lease)
            batches = checked_batches(patch, roots)
            while steps := await in_own_thread(lambda: next(batches, None)):
                status, reply = await envd.call("/patch/apply", {"steps": steps})
                if status != 204:
                    message = f"the grader cannot take its files: {reply[:400]!r}"
                    if io_error := (await self._guests.of_sandbox(grader_id, lease)).io_error:
                        raise HostError(f"{message}; before that, {io_error}")
                    raise WorkloadError(message, hint="give the grader a larger diskSizeMB" if status == 507 else None)


async def _resolve(envd: Envd, paths: Sequence[str]) -> list[bytes]:
    status, reply = await envd.call("/patch/resolve", {"paths": paths})
    if status == 401:  # it took the call for a client's
        hint = 'run agentenv setup; start an older snapshot with "memory": false'
        raise ConflictError("the template's guest is too old to be given files", hint=hint)
    if status == 400:
        raise InvalidError(f"the grader refuses the paths: {reply[:400]!r}")
    try:
        return _ROOTS.validate_json(reply)
    except ValidationError:
        raise GuestError(f"the grader failed to look the paths up: status {status}") from None


def checked_batches(patch: BinaryIO, roots: Sequence[bytes]) -> Iterator[list[dict[str, Any]]]:
    """Even a reader that the filesystem has taken over can change nothing outside `roots`."""
    prefixes, batch, size_bytes = tuple(root.rstrip(b"/") + b"/" for root in roots), [], 0
    for step in PatchStep.read_lines(patch):
        for path in (step.path, step.data) if step.action == "link" else (step.path,):
            if not (path + b"/").startswith(prefixes) or b".." in path.split(b"/"):
                raise WorkloadError("its filesystem has made the reader leave the paths")
        batch.append(step.model_dump(mode="json", exclude_defaults=True))
        size_bytes += len(step.data) + len(step.path) + sum(len(value) for _, value in step.xattrs)
        if len(batch) == BATCH_STEPS or size_bytes >= BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
