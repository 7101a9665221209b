"""What a sandbox asks of the cluster before it acts."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from agentenv_host.plugin.cluster import Spread
from agentenv_host.sandboxes.records import Record


class Ownership:
    """As on a host with neither a cluster nor a snapshot store, where every sandbox is its own for good."""

    @property
    def has_peers(self) -> bool:
        """Whether another node might take a sandbox just now."""
        return False

    def notice(self, sandbox_id: str) -> None:
        """Its state has changed."""

    async def admit(self, records: Sequence[Record]) -> None:
        """They are new, and about to start."""

    async def upload(self, record: Record) -> None:
        """Returns once its `snapshot_id` is in the store, whether or not it is paused."""

    async def spreading(self, parent: Record, timeout_s: int) -> AbstractAsyncContextManager[Spread]:
        """For starting children of its `snapshot_id` on other nodes."""
        return nullcontext(Spread())

    def request_upload(self, record: Record) -> None:
        """If it is paused, it goes to the store now, however short its pause has been."""

    async def can_release(self, record: Record) -> bool:
        """Whether it is paused, with its snapshot in the store."""
        return False

    async def is_stored(self, record: Record) -> bool:
        """Whether it would outlive this host."""
        return False

    async def offer(self, record: Record) -> None:
        """This is about to be saved. If it is released, other nodes must see the same."""

    async def lock(self, record: Record) -> None:
        """It is about to get a VM, so no other node may take it."""

    async def claim(self, record: Record) -> None:
        """It is about to change for good. The caller then saves it as no longer released."""
