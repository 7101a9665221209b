"""Network namespaces that a bind mount keeps alive, and that a thread enters with setns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv_host.plugin import linux

_OWN = "/proc/thread-self/ns/net"


@contextmanager
def _restoring_namespace() -> Iterator[None]:
    with open(_OWN, "rb", buffering=0) as own:
        try:
            yield
        finally:
            linux.setns(own.fileno(), linux.CLONE_NEWNET)


def pin(path: Path) -> None:
    """Bind-mounts the calling thread's network namespace at `path`."""
    path.touch(exist_ok=False)
    linux.mount(_OWN, path, flags=linux.MS_BIND)


@contextmanager
def created(path: Path) -> Iterator[None]:
    """Make a namespace at `path`, and run the block in it."""
    with _restoring_namespace():
        linux.unshare(linux.CLONE_NEWNET)
        pin(path)
        yield


@contextmanager
def entered(path: Path) -> Iterator[None]:
    """A socket made in the block stays in the namespace. Never await in it: the whole thread has moved."""
    with _restoring_namespace(), path.open("rb", buffering=0) as namespace:
        linux.setns(namespace.fileno(), linux.CLONE_NEWNET)
        yield


def remove(path: Path) -> None:
    """The kernel deletes the namespace, and its links, once its last process and socket have gone."""
    linux.unmount(path)
    path.unlink(missing_ok=True)
