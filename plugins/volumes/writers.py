"""Reaches the sandbox that is writing to a volume, on whichever node it is."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from agentenv_host.plugin.callers import ADMINISTRATOR, Access, acting_as
from agentenv_host.plugin.errors import NotFoundError, UnavailableError
from agentenv_host.plugin.operations import Body, Call, Reply, operation
from agentenv_host.plugin.volumes import VolumeServices
from agentenv_plugins.volumes.disks import Disks
from agentenv_plugins.volumes.records import Volume
from agentenv_plugins.volumes.store import VolumeStore


class VolumeCheckpoint(Body):
    volume: str


class VolumeCall(VolumeCheckpoint):
    request: dict[str, Any]


class VolumeAnswer(Reply):
    status: int
    content: str
    """In base64."""


@dataclass(frozen=True)
class Writers:
    _services: VolumeServices
    _store: VolumeStore
    _disks: Disks

    async def call(self, volume: Volume, request: dict[str, Any]) -> tuple[int, bytes]:
        """To its envd. Raises ConflictError if it is paused."""
        with _reaching(volume) as sandbox_id:
            if not (nodes := self._services.nodes) or self._services.mounts_of(sandbox_id):
                return await self._call_here(sandbox_id, volume.id, request)
            body = {"volume": volume.id, "request": request}
            answer = await nodes().call(nodes().me, "POST", f"/sandboxes/{sandbox_id}/volumes/call", body)
            return answer["status"], base64.b64decode(answer["content"])

    async def checkpoint(self, volume: Volume) -> Volume:
        """Makes all that it has written so far the volume's version."""
        with _reaching(volume) as sandbox_id:
            if not (nodes := self._services.nodes) or self._services.mounts_of(sandbox_id):
                await self._checkpoint_here(sandbox_id, volume.id)
            else:
                path = f"/sandboxes/{sandbox_id}/volumes/checkpoint"
                await nodes().call(nodes().me, "POST", path, {"volume": volume.id})
        return await self._store.get(volume.id)

    @operation("POST", "/sandboxes/{id}/volumes/call", status=200, access=Access.ADMIN)
    async def serve_call(self, call: Call, body: VolumeCall) -> VolumeAnswer:
        """Between nodes: pass part of a content request to the guest that is writing to the volume."""
        status, content = await self._call_here(call.id, body.volume, body.request)
        return VolumeAnswer(status=status, content=base64.b64encode(content).decode())

    @operation("POST", "/sandboxes/{id}/volumes/checkpoint", status=204, access=Access.ADMIN)
    async def serve_checkpoint(self, call: Call, body: VolumeCheckpoint) -> None:
        """Between nodes: save what a sandbox has written to a volume so far."""
        await self._checkpoint_here(call.id, body.volume)

    async def _call_here(self, sandbox_id: str, volume_id: str, request: dict[str, Any]) -> tuple[int, bytes]:
        root = self._path_of(sandbox_id, volume_id)
        return await self._services.envd_of(sandbox_id).call("/volume", request | {"root": root})

    async def _checkpoint_here(self, sandbox_id: str, volume_id: str) -> None:
        guests, path = self._services.disks.guests, self._path_of(sandbox_id, volume_id)
        async with guests.lease() as lease:
            drives = (await guests.of_sandbox(sandbox_id, lease)).manifest.drives
            disk = next(drive.disk for drive in drives if drive.mount_path == path)
            snapshot = await self._disks.snapshot_of(disk, (await self._store.get(volume_id)).image_layers, lease)
            saved = {"version": snapshot.id, "is_clean": False}
            await self._store.update(
                volume_id, lambda old: old.changed(**saved) if old.writer == sandbox_id else old, snapshot
            )

    def _path_of(self, sandbox_id: str, volume_id: str) -> str:
        for mount in self._services.mounts_of(sandbox_id):
            if mount.volume_id == volume_id and not mount.read_only:
                return mount.path
        raise NotFoundError(f"sandbox {sandbox_id} is not writing to that volume")


@contextmanager
def _reaching(volume: Volume) -> Iterator[str]:
    """The volume's token, or its team's key, has been checked."""
    assert volume.writer
    try:
        with acting_as(ADMINISTRATOR):
            yield volume.writer
    except NotFoundError as error:
        message = f"the volume {volume.name} is held by sandbox {volume.writer}, which is starting or has ended"
        raise UnavailableError(message, hint="try again; if its node is gone for good, release the volume") from error
