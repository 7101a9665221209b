"""How a plugin's operations act on this node's sandboxes. Each call does what the route of the same name does."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from agentenv_host.plugin.operations import Reply
from agentenv_host.plugin.sandboxes import Summary, Transition
from agentenv_host.plugin.startup import Envd
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.supervisor import Line


class SandboxReply(Reply):
    sandbox_id: str
    template_id: str
    alias: str
    client_id: str
    envd_version: str


class Connection(SandboxReply):
    """The reply to a create, from which an SDK makes its sandbox object."""

    envd_access_token: str
    traffic_access_token: str | None
    domain: str | None


class Sandboxes(Protocol):
    """A change finishes or is undone, even if its caller is cancelled.

    An unknown id raises NotFoundError, and so does that of a sandbox which the current caller may not reach.
    """

    async def get(self, sandbox_id: str) -> Summary: ...

    async def connection(self, sandbox_id: str) -> Connection:
        """With its tokens. It changes nothing."""

    async def matching(self, metadata: Mapping[str, str]) -> Sequence[Summary]:
        """Those of the caller's team that have all of these pairs, oldest first, but for any still being created."""

    async def create(
        self, body: Mapping[str, object], *, cold: bool = False, disks: Mapping[str, Layers] = {}
    ) -> Connection:
        """`body` is the JSON of `POST /sandboxes` or, with `cold`, of `POST /sandboxes-cold`.

        A drive's source may also be one of `disks`, for which the caller holds a lease.
        """

    async def pause(self, sandbox_id: str, *, memory: bool = True) -> None: ...

    async def resume(self, sandbox_id: str, timeout_s: int) -> Connection: ...

    async def extend(self, sandbox_id: str, timeout_s: int) -> None:
        """Lets one that is not paused run for at least that much longer."""

    async def metrics(self, sandbox_id: str, start: int) -> Sequence[Mapping[str, Any]]:
        """The JSON of its samples since that Unix time."""

    async def console(self, sandbox_id: str) -> Sequence[Line]: ...

    async def transitions(self, sandbox_id: str) -> Sequence[Transition]:
        """Those that `GET /events` has of it, oldest first."""

    async def kill(self, sandbox_id: str) -> None: ...

    async def snapshot(self, sandbox_id: str, *, memory: bool = True) -> str:
        """Returns its new name, which works as a template and as a drive's source."""

    async def delete_snapshot(self, name: str) -> None: ...

    def envd(self, sandbox_id: str) -> Envd:
        """Each of its calls counts as traffic, and wakes a hibernated sandbox."""
