"""Network namespaces that are kept alive by a bind mount, and visited by one thread at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv_host.plugin import linux

_OWN = "/proc/thread-self/ns/net"


@contextmanager
def _coming_back() -> Iterator[None]:
    with open(_OWN, "rb", buffering=0) as own:
        try:
            yield
        finally:
            linux.setns(own.fileno(), linux.CLONE_NEWNET)


def pin(path: Path) -> None:
    """Make `path` stand for the namespace that this thread is in."""
    path.touch(exist_ok=False)
    linux.mount(_OWN, path, flags=linux.MS_BIND)


@contextmanager
def created(path: Path) -> Iterator[None]:
    """Make a namespace at `path`, and run the block in it."""
    with _coming_back():
        linux.unshare(linux.CLONE_NEWNET)
        pin(path)
        yield


@contextmanager
def entered(path: Path) -> Iterator[None]:
    """A socket made in the block stays in the namespace. Never await in it: the whole thread has moved."""
    with _coming_back(), path.open("rb", buffering=0) as namespace:
        linux.setns(namespace.fileno(), linux.CLONE_NEWNET)
        yield


def remove(path: Path) -> None:
    """The kernel deletes the namespace, and its links, once its last process and socket have gone."""
    linux.unmount(path)
    path.unlink(missing_ok=True)
