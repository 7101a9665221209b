"""How a process that reads lazy layers, such as the block server, gets their chunks from other nodes first."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import entry_points
from pathlib import Path
from typing import Protocol

MIRRORS = "agentenv.mirrors"
"""The entry point group of the function that makes a `Mirror` from the arguments of `open_mirror`.

It is not a hook, so that a daemon need not load every plugin.
"""

Chunks = Callable[[int], bytes]
"""Gives a chunk by its number. Raises ValueError if it arrived corrupt, or else the error of its download."""
Held = Callable[[str, int], bytes | None]
"""Gives the chunk with that key and number if this node has it. It never fetches."""


class Origin(Protocol):
    """Numbered chunks in a registry or a store, each of which can be checked without trusting whoever sent it."""

    @property
    def key(self) -> str:
        """64 hex digits. Equal keys mean equal chunks, and an equal right to read them."""

    def length(self, number: int) -> int: ...

    def check(self, number: int, chunk: bytes) -> None:
        """Raises ValueError."""

    def download(self, first: int, last: int) -> Chunks:
        """With one request. The result checks each chunk."""


class Mirror:
    """This one knows no other node. Its calls block, and may come from any thread."""

    @property
    def has_peers(self) -> bool:
        return False

    def fetching(self, origin: Origin, numbers: Sequence[int]) -> AbstractContextManager[Chunks]:
        """Gets these ascending chunks, checked. Keep them inside the block: after it, other nodes get what is held."""
        return nullcontext(origin.download(numbers[0], numbers[-1]))


def open_mirror(runtime: Path, held: Held) -> Mirror:
    """Only one process of a home may call this, and only once. `runtime` is `Host.runtime`."""
    for entry in entry_points(group=MIRRORS):
        mirror: Mirror = entry.load()(runtime, held)
        return mirror
    return Mirror()
