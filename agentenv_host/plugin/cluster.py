"""The cluster provider, and this agent as it sees it.

Each sandbox belongs to one node. Only one that its node has *released* can go to another: it is paused, its snapshot
is in the store, and its node asks the cluster before it changes anything about it. So a VM never runs in two places.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.plugin.callers import ADMINISTRATOR, DEFAULT_TEAM, Caller
from agentenv_host.plugin.cpu import Processor
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.placement import Candidate, Placing
from agentenv_host.plugin.provider import Provider
from agentenv_host.plugin.proxy import Peer
from agentenv_host.plugin.sandboxes import Ending


@dataclass(frozen=True)
class Resident:
    """A sandbox of which this node has a record."""

    sandbox_id: str
    template: str
    started_at: float
    state: Literal["passing", "running", "paused"]
    """A hibernated one is running."""
    released: bool
    team: str = DEFAULT_TEAM


@dataclass(frozen=True)
class Parcel:
    """All that another node needs to take a released sandbox."""

    record: str
    """Only an agent reads this. It holds the sandbox's tokens."""
    layers: Sequence[str]
    platform: str | None
    """That of the nodes that can restore its memory, if it has any."""
    processor: Processor | None = None
    """Those nodes must also have a `processor` with no obstacle to this."""


@dataclass(frozen=True)
class Fork:
    """All that another node needs to start children of a sandbox, once its snapshot has been uploaded."""

    parent: Parcel
    timeout_s: int


@dataclass(frozen=True)
class RemoteChild:
    """What a fork's reply says of a child on another node than its parent's."""

    sandbox_id: str
    template: str
    access_token: str
    traffic_token: str | None
    node_id: str
    domain: str | None


class Spread:
    """A fork's children on other nodes. This one starts none."""

    async def start(self, count: int) -> Sequence[RemoteChild | AgentenvError]:
        """Leaves out those that no node has taken. The errors are those that another node would only repeat."""
        return ()

    async def commit(self) -> Sequence[RemoteChild | AgentenvError]:
        """Has their nodes keep them. Returns the same outcomes, with an error for each whose node has failed since."""
        return ()


Confirm = Callable[[Sequence[RemoteChild | AgentenvError]], Awaitable[None]]

Names = Mapping[str, str | None]
"""From a template's NAME:TAG to a text that only an agent reads. None deletes it."""


class Node(ABC):
    id: str
    """Eight hex digits. The id of each of its builds, pulls, imports and pushes starts with them."""
    platform: str
    other_platforms: Sequence[str] = ()
    """Those whose memory it can restore too."""
    processor: Processor | None = None

    @property
    @abstractmethod
    def drained(self) -> bool: ...

    # Sandboxes.

    @abstractmethod
    def sandbox_ids(self) -> Collection[str]: ...

    @abstractmethod
    def resident(self, sandbox_id: str) -> Resident | None: ...

    def request_upload(self, sandbox_id: str) -> None:
        """If it is paused, it goes to the store now. Unasked, it goes only once its pause has lasted a while."""
        return

    @abstractmethod
    async def can_release(self, sandbox_id: str) -> bool: ...

    @abstractmethod
    async def release(self, sandbox_id: str) -> None:
        """If it still can be. It ends in a call of `Cluster.offer`."""

    @abstractmethod
    async def adopt(self, parcel: Parcel) -> None:
        """Durably, as a released sandbox, in place of any older copy. Call before the cluster is told."""

    async def resume_moved(self, sandbox_id: str, timeout_s: int) -> None:
        """Resumes an adopted one that was running until its node was drained. No quota refuses it."""
        raise NotImplementedError

    @abstractmethod
    async def give_up(self, sandbox_id: str, ending: Ending | None) -> None:
        """It is no longer this node's: it has moved or, with `ending`, has been reported as ended."""

    @abstractmethod
    async def ending_of(self, sandbox_id: str) -> Ending | None: ...

    @abstractmethod
    async def remember(self, sandbox_id: str, template: str, started_at: float, ending: Ending) -> None:
        """The end of a sandbox whose own node cannot tell of it. It is kept for the current caller's team."""

    # Other nodes' forks.

    def room_for(self, fork: Fork, most: int) -> int:
        """How many of its children would start here without waiting for room."""
        return 0

    async def start_children(self, fork: Fork, count: int, confirm: Confirm) -> None:
        """Gives `confirm` the outcomes of those that found room. They are recorded if it returns, and undone if not."""
        raise NotImplementedError

    # Templates.

    @abstractmethod
    async def introduce(self, cluster_id: str) -> Names | None:
        """None if it has joined that cluster before. Otherwise it takes back what it had released to any other, and
        gives its templates. Once those are shared, call `joined`.
        """

    @abstractmethod
    async def joined(self, cluster_id: str) -> None: ...

    @abstractmethod
    async def mirror(self, names: Names, *, complete: bool) -> None:
        """Bring its templates into line. If `complete`, there are no others."""

    # Removing a node. One that keeps nothing in a store needs none of these.

    async def pins_of(self, node_id: str) -> Sequence[str]:
        """Those that another node has in the snapshot store."""
        return ()

    async def free_pins(self, pins: Sequence[str]) -> Sequence[str]:
        """Takes over the templates and volumes that they keep, and then collects the rest.

        Their node's sandboxes must have moved or ended, and it must `renew_pins` before it is a member again.
        Returns the templates that are not in the store.
        """
        return ()

    async def renew_pins(self) -> None:
        """This node has been removed, so any of its pins and uploads may be gone."""
        return

    # Placement.

    @abstractmethod
    async def candidacy(self, placing: Placing) -> Candidate: ...

    @abstractmethod
    def rank(self, placing: Placing, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        """By the hook `agentenv_place`."""

    # Traffic.

    @abstractmethod
    def signer(self, method: str, path: str) -> str | None:
        """The sandbox of this node whose token has signed that URL."""


class Cluster(Provider, ABC):
    """A call that needs the cluster raises UnavailableError while that is out of reach, or MovedError."""

    nodes: Nodes = Nodes()
    """What other plugins get. `join` may set it."""
    knows_teams = False
    """Whether `current_caller()` goes with each call to another node. If not, only the administrator is served."""

    @property
    def has_peers(self) -> bool:
        """Whether another node might take a sandbox just now. If not, no fork spreads, and a drain pauses all."""
        return False

    @abstractmethod
    async def join(self, node: Node) -> None:
        """Start the work of a member. It must succeed even while the cluster is out of reach."""

    @abstractmethod
    async def leave(self) -> None:
        """The agent is exiting. Its sandboxes run on, so it stays a member for long enough to be restarted."""

    async def intercept(self, request: web.Request, serve: Handler) -> web.StreamResponse:
        """Comes before any key is checked, and gets errors as replies. It may verify a body, and sign a reply."""
        return await serve(request)

    @abstractmethod
    def is_from_a_peer(self, request: web.Request) -> bool:
        """Whether another node vouches for its API key. It does not for what it relays to a guest."""

    def caller_of(self, request: web.Request) -> Caller:
        """For whom a peer has sent it."""
        return ADMINISTRATOR

    @abstractmethod
    async def handle(self, request: web.Request, here: Handler) -> web.StreamResponse:
        """Every request to the API that may be served passes through this. `here` serves it on this node."""

    @abstractmethod
    async def peer_for(self, sandbox_id: str | None, method: str, path: str, proof: str) -> Peer | None:
        """Every request for a guest passes through this, as `Router.peer_for`. None has it served on this node."""

    @abstractmethod
    def notice(self, sandbox_id: str) -> None:
        """Something about it has changed on this node."""

    @abstractmethod
    async def admit(self, sandboxes: Sequence[Resident]) -> None:
        """They are new, and about to start here."""

    @abstractmethod
    async def offer(self, sandbox_id: str, parcel: Parcel) -> None:
        """It is released, or the record of a released one is about to change."""

    @abstractmethod
    def is_offered(self, sandbox_id: str) -> bool:
        """Whether it would outlive this node."""

    @abstractmethod
    async def lock(self, sandbox_id: str) -> None:
        """A released one is about to get a VM. Others may now take it only if this node dies."""

    @abstractmethod
    async def claim(self, sandbox_id: str) -> None:
        """A released one is about to be served, rolled back or killed, and so its parcel is void."""

    @abstractmethod
    async def rename(self, names: Names) -> None:
        """All or none. Returns once this node has been told to mirror them, and every earlier change."""

    def spreading(
        self, fork: Fork, placing: Placing, upload: Callable[[], Awaitable[None]]
    ) -> AbstractAsyncContextManager[Spread]:
        """Call `upload` before a node is given the fork. Children that the block does not commit are undone."""
        return nullcontext(Spread())

    def holding_requests(self, sandbox_id: str) -> AbstractAsyncContextManager[None]:
        """The block pauses and evacuates it. New requests for it wait, and then go to wherever it is."""
        return nullcontext()

    @abstractmethod
    async def evacuate(self, timeouts_s: Mapping[str, int | None]) -> list[str]:
        """Move these paused sandboxes, and resume those that have a timeout. Returns a line for each failure."""
