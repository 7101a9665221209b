"""How a plugin authenticates callers, audits their requests and limits what their teams use."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from aiohttp import web

from agentenv_host.plugin.callers import Caller
from agentenv_host.plugin.operations import Operation


@dataclass(frozen=True)
class Use:
    """Of sandboxes that are not paused. Their sizes count, whatever they really hold."""

    sandboxes: int = 0
    memory_mib: int = 0
    vcpus: int = 0

    def __add__(self, other: "Use") -> "Use":
        return Use(self.sandboxes + other.sandboxes, self.memory_mib + other.memory_mib, self.vcpus + other.vcpus)


@dataclass(frozen=True)
class Usage:
    """What teams have on this node."""

    running: Callable[[], Mapping[str, Use]]
    """By team, with the starts that every `check_start` has allowed."""
    waiting: Callable[[], Mapping[str, int]]
    """By team, the VMs that wait for room."""
    stored_bytes: Callable[[str], Awaitable[int]]
    """Of one team's snapshots, built templates, volumes and paused sandboxes. It takes longer the more the team has."""


class AccessPolicy:
    """Override what you need. It all runs on the event loop. A check refuses by raising an AgentenvError."""

    async def start(self) -> None:
        """Before the agent listens."""

    async def stop(self) -> None: ...

    def operations(self) -> Sequence[Operation]:
        """Routes that share its state."""
        return ()

    async def authenticate(self, key: str, request: web.Request) -> Caller | None:
        """`key` is the X-API-Key, or else the bearer token, or empty. None leaves it to the next policy."""
        return None

    def audit(self, caller: Caller, request: web.Request, response: web.StreamResponse | None) -> None:
        """A client's request has been answered or, with None, the client has left. What it began may still finish."""

    async def check_start(self, team: str, added: Use, *, is_new: bool) -> None:
        """A create or fork (`is_new`), a resume or a rollback needs that much more. A team's calls take turns."""

    async def check_storage(self, team: str) -> None:
        """Before an operation that is marked `stores`, and before `check_build`."""

    async def check_build(self, team: str, vm: Use) -> None:
        """As a build is accepted, and again when its turn comes. `Usage.running` does not count builds' VMs."""

    async def metrics(self) -> bytes:
        """More lines for GET /metrics."""
        return b""
