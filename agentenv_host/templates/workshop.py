"""VMs that belong to no sandbox, in which templates are made."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from agentenv_host.ids import new_id, new_token
from agentenv_host.plugin.errors import GuestError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.sandboxes.capture import Capturer, Lineage
from agentenv_host.sandboxes.envd_client import Command, Identity
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.snapshots.manifest import Size

MAX_LINE_BYTES = 2000
LINES_IN_AN_ERROR = 5


def login_shell(script: str) -> tuple[str, ...]:
    """As the SDKs run a command."""
    return "/bin/bash", "-l", "-c", script


class WorkVm:
    def __init__(self, instance: Instance, identity: Identity, capturer: Capturer, start: Snapshot, hold: Hold) -> None:
        self._instance = instance
        self._identity = identity
        self._capturer = capturer
        self._lineage = Lineage(start.id, start.id if start.manifest.memory else None)
        self._hold = hold

    async def warm_up(self) -> None:
        await self._instance.envd.warm_up(self._identity)

    async def status_of(self, command: Command, say: Callable[[str], None]) -> int:
        """`say` gets each line of its output."""
        pending = b""

        def split(output: bytes) -> None:
            nonlocal pending
            *lines, pending = (pending + output).split(b"\n")
            if len(pending) > MAX_LINE_BYTES:
                lines, pending = [*lines, pending], b""
            for line in lines:
                say(line[:MAX_LINE_BYTES].decode(errors="replace"))

        status = await self._instance.while_alive(self._instance.envd.run(self._identity, command, split))
        split(b"\n" if pending else b"")
        return status

    async def run(self, command: Command, say: Callable[[str], None], *, name: str) -> None:
        """Raises GuestError unless it succeeds."""
        last_lines = deque[str](maxlen=LINES_IN_AN_ERROR)

        def note(line: str) -> None:
            last_lines.append(line[:300])
            say(line)

        try:
            status = await self.status_of(command, note)
        except GuestError as error:
            problem = error.message
        else:
            if status == 0:
                return
            problem = f"exit status {status}" + (f", after {' / '.join(last_lines)!r}" if last_lines else "")
        raise GuestError(f"failed to run command {name[:500]!r}: command failed: {problem}")

    async def capture_disk(self) -> Snapshot:
        """As an image of its root disk. The VM runs on."""
        async with self._capturer.capture(
            self._instance, self._lineage, self._identity.defaults, self._hold, memory=False
        ) as captured:
            image = await self._hold.add(lambda _: captured.snapshot.manifest.as_image())
        self._lineage = Lineage(image.id, None)  # so that compaction, which would unshare layers, finds no chain
        return image

    async def capture_memory(self) -> Snapshot:
        """With its disk synced. The VM stays frozen."""
        await self._instance.envd.sync()
        async with self._capturer.capture(
            self._instance, self._lineage, self._identity.defaults, self._hold, last=True
        ) as captured:
            return captured.snapshot


class Workshop:
    def __init__(self, launcher: Launcher, capturer: Capturer) -> None:
        self._launcher = launcher
        self._capturer = capturer

    @asynccontextmanager
    async def vm(self, start: Snapshot, size: Size, hold: Hold, *, online: bool) -> AsyncIterator[WorkVm]:
        identity = Identity(new_id(), new_token(), start.manifest.defaults)
        egress = EgressPolicy() if online else None
        instance = await self._launcher.start(identity, start, size, boot=False, egress=egress)
        try:
            yield WorkVm(instance, identity, self._capturer, start, hold)
        finally:
            await self._launcher.stop(instance, "its work was done")

    async def image_of(self, snapshot: Snapshot, hold: Hold) -> Snapshot:
        """Its root disk, whole. What the guest had not synced is in its memory, so that is restored to sync it."""
        manifest, key = snapshot.manifest, f"disk {snapshot.id}"
        if not (manifest.memory or manifest.changes or manifest.drives):
            return snapshot
        if image := await hold.cached(key):
            return image
        if manifest.memory:
            async with self.vm(snapshot, manifest.size, hold, online=False) as vm:
                image = await vm.capture_disk()
        else:
            image = await hold.add(lambda _: manifest.as_image())
        await hold.cache(key, image, of_image=snapshot)
        return image
