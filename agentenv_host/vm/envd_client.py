"""The agent's own calls to a guest's envd. The guest is not trusted: every wait and every read is bounded."""

import asyncio
import base64
import errno
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import aiohttp
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from agentenv_host.plugin import envd
from agentenv_host.plugin.density import GuestMemory
from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.errors import SLOW_HOST_HINT, GuestError, InvalidError, WorkloadError
from agentenv_host.plugin.manifest import Defaults, Drive
from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.startup import MAX_REPLY_BYTES

BOOT_TIMEOUT_S = 120
CALL_TIMEOUT_S = 30
HEALTH_TIMEOUT_S = 5
SYNC_TIMEOUT_S = 120
GUESTS_SHARE = 1 / 6
"""Of a call's timeout. A guest that has had so much time, and has not answered, is broken."""
_BROKEN_HINT = 'its workload has broken it; a resume or create with "memory": false boots from its disk'
_FROM_THE_GUEST = {None, errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.ENOPROTOOPT, errno.EPIPE}
"""The errors of a connection that only a packet from the guest can cause."""
_IDLE_CONNECTION_S = 300
_MAX_SYN_COUNT = 127
_URL = f"http://{GUEST_ADDRESS}:{envd.PORT}"


@dataclass(frozen=True)
class Identity:
    vm_id: str
    access_token: str
    defaults: Defaults


@dataclass(frozen=True)
class NewDisks:
    """What a guest is to mount. It mounts its root disk too, if it has not yet, and grows that to this size."""

    root_mib: int
    drives: Mapping[int, Drive]
    """By the number of each one's device."""


@dataclass(frozen=True)
class Activity:
    commands: int
    connections: int
    """To the outside."""
    computing: bool


_Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Usage(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel)
    cpu_count: _Count
    cpu_used_pct: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    mem_used: _Count
    mem_total: _Count
    mem_cache: _Count
    disk_used: _Count
    disk_total: _Count


_USAGE, _MEMORY, _ACTIVITY = TypeAdapter(Usage), TypeAdapter(GuestMemory), TypeAdapter(Activity)
ReportT = TypeVar("ReportT")
_Wait = Callable[[float, Callable[[], None]], Awaitable[None]]


def _mounts(drives: Mapping[int, Drive]) -> list[dict[str, object]]:
    return [{"number": n, "path": d.mount_path, "readOnly": d.read_only, "folder": d.folder} for n, d in drives.items()]


def guest_session(open_socket: Callable[[], socket.socket]) -> aiohttp.ClientSession:
    """An HTTP client for one VM."""

    def patient_socket(_: object) -> socket.socket:
        """The kernel would give up connecting after two minutes, before a slow host has given a guest its time."""
        (connection := open_socket()).setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, _MAX_SYN_COUNT)
        return connection

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_S, socket_factory=patient_socket),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        max_line_size=envd.MAX_HEADER_BYTES,
        max_field_size=envd.MAX_HEADER_BYTES,
    )


class EnvdClient:
    def __init__(self, session: aiohttp.ClientSession, timeout_scale: float) -> None:
        self._session = session
        self._scale = timeout_scale
        self.wait_until_given: _Wait | None = None
        """That of `guest_time`, for this VM. It is set once a workload may have broken the guest."""

    async def close(self) -> None:
        await self._session.close()

    async def wait_until_booted(self) -> None:
        async with self._deadline("finish booting", BOOT_TIMEOUT_S, patient=True):
            while not await self.is_healthy(timeout_s=0.5):
                await asyncio.sleep(0.02)

    async def is_healthy(self, timeout_s: float = HEALTH_TIMEOUT_S) -> bool:
        try:
            await self._call("report its health", timeout_s, "GET", "/health", patient=True)
        except GuestError:
            return False
        return True

    async def greet(self, identity: Identity, disks: NewDisks | None = None) -> None:
        """The one call that ends every boot and restore: clock, randomness, id, token, environment and disks."""

        async def stamped_body() -> AsyncIterator[bytes]:
            # Runs when envd asks for the body, so the time is not stale by however long the guest took to wake.
            yield json.dumps(
                {
                    "sandboxId": identity.vm_id,
                    "accessToken": identity.access_token,
                    "envVars": identity.defaults.environment,
                    "defaultUser": identity.defaults.user,
                    "defaultWorkdir": identity.defaults.workdir,
                    "volumes": identity.defaults.image.volumes,
                    "disks": disks and {"rootMib": disks.root_mib, "drives": _mounts(disks.drives)},
                    "entropy": base64.b64encode(os.urandom(64)).decode(),
                    "timeNs": time.time_ns(),
                }
            ).encode()

        timeout_s, body = SYNC_TIMEOUT_S if disks else CALL_TIMEOUT_S, stamped_body()
        await self._call("take its identity", timeout_s, "POST", "/init", mounts=bool(disks), data=body, expect100=True)

    async def prepare(self, drives: Sequence[Drive], defaults: Defaults) -> None:
        """Only for the first release's guest, whose greeting takes no disks."""
        request = {"drives": _mounts(dict(enumerate(drives, 1))), "workdir": defaults.workdir}
        await self._call("set up its disks", SYNC_TIMEOUT_S, "POST", "/prepare", mounts=True, json=request)

    async def run(self, identity: Identity, command: Command, on_output: Callable[[bytes], None]) -> int:
        """Returns the exit code. Sets no deadline, and cancelling it leaves the command running."""
        process = {"cmd": command.argv[0], "args": command.argv[1:], "envs": command.environment, "cwd": command.cwd}
        headers = {"X-Access-Token": identity.access_token, "Content-Type": envd.STREAM_CONTENT_TYPE}
        headers["Authorization"] = f"Basic {base64.b64encode(f'{command.user}:'.encode()).decode()}"
        url, request = f"{_URL}/process.Process/Start", envd.frame({"process": process, "stdin": False})
        frames = envd.FrameSplitter()
        try:
            async with self._session.post(url, headers=headers, data=request, allow_redirects=False) as reply:
                async for chunk in reply.content.iter_any():
                    for _, message in map(envd.decode, frames.feed(chunk)):
                        match message:
                            case {"event": {"data": {"stdout": str(data)} | {"stderr": str(data)}}}:
                                on_output(base64.b64decode(data))
                            case {"event": {"end": dict(end)}}:
                                return int(end.get("exitCode", 0))
                            case {"error": {"code": str(code), "message": str(reason)}}:
                                raise GuestError(f"{code[:64]}: {reason[:1000]}")
        except (aiohttp.ClientError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise GuestError(f"the command's stream broke: {type(error).__name__}") from error
        raise GuestError("the guest did not say how the command ended")

    async def run_briefly(self, identity: Identity, command: Command) -> int:
        async with self._deadline("run a command of the host's", CALL_TIMEOUT_S, patient=True):
            return await self.run(identity, command, lambda _: None)

    async def sync(self) -> None:
        await self._call("answer", CALL_TIMEOUT_S, "GET", "/health")  # a guest that is deaf need not get a sync's time
        await self._call("sync its disk", SYNC_TIMEOUT_S, "POST", "/sync")

    async def usage(self) -> Usage:
        return await self._report("usage", "/metrics", _USAGE)

    async def memory(self) -> GuestMemory:
        return await self._report("memory", "/memory", _MEMORY)

    async def activity(self) -> Activity:
        return await self._report("activity", "/activity", _ACTIVITY)

    async def drop_cache(self, size_bytes: int) -> None:
        await self._call("drop its cache", SYNC_TIMEOUT_S, "POST", "/drop-cache", json={"bytes": size_bytes})

    async def call(self, path: str, body: object) -> tuple[int, bytes]:
        """For a plugin, which judges the reply itself."""
        async with (
            self._deadline("answer", CALL_TIMEOUT_S, patient=False),
            self._session.post(
                _URL + path, headers={envd.CONTROL_HEADER: "1"}, json=body, allow_redirects=False
            ) as reply,
        ):
            return reply.status, await envd.read_short(reply.content.read, MAX_REPLY_BYTES)

    async def _report(self, what: str, path: str, model: TypeAdapter[ReportT]) -> ReportT:
        try:
            return model.validate_json(await self._call(f"report its {what}", CALL_TIMEOUT_S, "GET", path))
        except ValidationError:
            raise self._broken(f"the guest's report of its {what} makes no sense") from None

    async def warm_up(self, identity: Identity) -> None:
        """Run a login shell, so that clones find it in shared memory. An image may have none, which is fine."""
        await self._call(
            "run a first command",
            CALL_TIMEOUT_S,
            "POST",
            "/process.Process/Start",
            patient=True,
            headers={"X-Access-Token": identity.access_token, "Content-Type": envd.STREAM_CONTENT_TYPE},
            data=envd.frame({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", "true"]}}),
        )

    async def _call(
        self,
        doing: str,
        timeout_s: float,
        method: str,
        path: str,
        *,
        headers: dict[str, str] | None = None,
        mounts: bool = False,
        patient: bool = False,
        **body: Any,
    ) -> bytes:
        """A call that `mounts` disks may be refused because of them. A `patient` one gives the guest all its time."""
        headers = {envd.CONTROL_HEADER: "1", **(headers or {})}
        async with (
            self._deadline(doing, timeout_s, patient=patient),
            self._session.request(method, _URL + path, headers=headers, allow_redirects=False, **body) as reply,
        ):
            text = await envd.read_short(reply.content.read)
            if reply.status >= 300:
                message = f"the guest failed to {doing}: {reply.status} {text!r}"
                if mounts and reply.status in (400, 403, 404):
                    raise InvalidError(message, hint="check the image, and the drives' paths against theirs")
                raise self._broken(message)
            return text

    @asynccontextmanager
    async def _deadline(self, doing: str, timeout_s: float, *, patient: bool) -> AsyncIterator[None]:
        """It comes early if the guest has had its share, and is put off while a slow host is still giving it that."""

        def end_in(seconds: float) -> None:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)

        async def follow(wait_until_given: _Wait) -> None:
            await wait_until_given(share_s, lambda: end_in(timeout_s * self._scale))
            end_in(0)

        share_s, watch = timeout_s * self._scale * GUESTS_SHARE, None
        try:
            async with asyncio.timeout(timeout_s * self._scale) as deadline:
                if self.wait_until_given and not patient:
                    watch = asyncio.create_task(follow(self.wait_until_given))
                yield
        except TimeoutError:
            if watch and watch.done():
                watch.result()
                raise self._broken(f"the guest did not {doing} in {share_s:g} s of its own time") from None
            message = f"the guest did not {doing} within {timeout_s * self._scale:g} s"
            raise GuestError(message, hint=SLOW_HOST_HINT) from None
        except aiohttp.ClientError as error:
            kind = self._broken if getattr(error, "errno", None) in _FROM_THE_GUEST else GuestError
            raise kind(f"the guest failed to {doing}: {type(error).__name__}") from error
        finally:
            if watch:
                watch.cancel()

    def _broken(self, message: str) -> GuestError:
        return WorkloadError(message, hint=_BROKEN_HINT) if self.wait_until_given else GuestError(message)
