"""The calls that only the host makes."""

import os
import re
import time
from dataclasses import dataclass, field

from . import activity, memory
from .disks import Drive
from .errors import InvalidRequest
from .http_server import Exchange
from .loopback import Loopback
from .machine import MAX_ENTROPY_BYTES, Machine
from .messages import Message
from .metrics import Metrics
from .processes import ProcessTable
from .worker import in_thread

_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


@dataclass(frozen=True, slots=True)
class Sandbox:
    """This guest's identity, as set by the last /init."""

    id: str
    access_token: bytes = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    default_user: str
    default_workdir: str | None


class Control:
    def __init__(self, machine: Machine, loopback: Loopback, processes: ProcessTable) -> None:
        self._processes = processes
        self._machine = machine
        self._loopback = loopback
        self._metrics = Metrics()
        self.sandbox: Sandbox | None = None

    async def init(self, exchange: Exchange) -> None:
        """Give a guest that was just booted or restored its time, randomness and identity, and any new disks."""
        body = await exchange.read_all()
        arrived_ns = time.monotonic_ns()

        request = Message.parse(body)
        sandbox = Sandbox(
            id=request.required("sandboxId", str),
            access_token=request.required("accessToken", str).encode(),
            environment=request.environment("envVars"),
            default_user=request.required("defaultUser", str),
            default_workdir=request.optional("defaultWorkdir", str),
        )
        host_time_ns = request.required("timeNs", int)
        entropy = request.binary("entropy")
        disks = _parse_disks(request.message("disks")) if "disks" in request else None
        folders = [sandbox.default_workdir or "", *request.strings("volumes")]
        if not _HOST_NAME.fullmatch(sandbox.id):
            raise InvalidRequest(f"sandboxId {sandbox.id!r} cannot be a host name")
        if not 0 < len(entropy) <= MAX_ENTROPY_BYTES:
            raise InvalidRequest(f"entropy must hold 1 to {MAX_ENTROPY_BYTES} bytes")

        # Should a step below fail, a clone must not go on honouring its parent's token.
        self.sandbox = None
        self._machine.set_clock(host_time_ns + time.monotonic_ns() - arrived_ns)
        self._machine.reseed(entropy)
        if disks:
            self._machine.set_up_disks(*disks, [folder for folder in folders if folder.startswith("/")])
        self._machine.set_host_name(sandbox.id, exchange.own_address)
        self._metrics.start_interval()
        self.sandbox = sandbox
        # Their peers were left behind when the snapshot was taken.
        exchange.connection.reset_others()
        self._loopback.reset_connections()
        exchange.reply_no_content()

    async def sync(self, exchange: Exchange) -> None:
        await self._machine.sync()
        exchange.reply_no_content()

    async def metrics(self, exchange: Exchange) -> None:
        exchange.reply_json(200, self._metrics.sample())

    async def activity(self, exchange: Exchange) -> None:
        # Counted last, so that a command that starts meanwhile is not missed.
        computing = await activity.is_computing(self._machine.workload_cpu_s)
        connections = activity.outside_connections(exchange.peer_address, self._machine.workload_pids())
        report = {"computing": computing, "connections": connections, "commands": len(self._processes.running())}
        exchange.reply_json(200, report)

    async def memory(self, exchange: Exchange) -> None:
        exchange.reply_json(200, memory.describe())

    async def drop_cache(self, exchange: Exchange) -> None:
        await self._machine.drop_cache(Message.parse(await exchange.read_all()).required("bytes", int))
        exchange.reply_no_content()

    async def resolve_paths(self, exchange: Exchange) -> None:
        from . import patching  # which only a grader needs

        paths = Message.parse(await exchange.read_all()).strings("paths")
        exchange.reply_json(200, await in_thread(patching.resolve, paths))

    async def apply_patch(self, exchange: Exchange) -> None:
        from . import patching

        await in_thread(patching.apply, Message.parse(await exchange.read_all()).required("steps", list))
        # The patch may have brought another guest's name, but also links for this to write through.
        if self.sandbox and not any(map(os.path.islink, ("/etc", "/etc/hosts", "/etc/hostname"))):
            self._machine.set_host_name(self.sandbox.id, exchange.own_address)
        exchange.reply_no_content()

    async def volume(self, exchange: Exchange) -> None:
        from . import volume_files  # which only a sandbox with a writable volume needs

        exchange.reply_json(200, await in_thread(volume_files.perform, Message.parse(await exchange.read_all())))

    async def loopback(self, exchange: Exchange) -> None:
        port = Message.parse(await exchange.read_all()).required("port", int)
        if not 0 < port <= 0xFFFF:
            raise InvalidRequest(f"port must be 1 to 65535, not {port}")
        exchange.reply_json(200, {"port": self._loopback.expose(port, exchange.own_address)})


def _parse_disks(disks: Message) -> tuple[int, list[Drive]]:
    drives = [
        Drive(
            number=drive.required("number", int),
            path=drive.required("path", str),
            read_only=drive.required("readOnly", bool),
            folder=drive.optional("folder", str) or "",
        )
        for drive in map(Message, disks.required("drives", list))
    ]
    return disks.required("rootMib", int), drives
