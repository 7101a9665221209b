"""Labels log records with the sandbox that they are about."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current_sandbox = ContextVar[str | None]("sandbox_id", default=None)


@contextmanager
def about(sandbox_id: str | None) -> Iterator[None]:
    """In the journal, what is logged in the block has this as its SANDBOX_ID."""
    token = current_sandbox.set(sandbox_id)
    try:
        yield
    finally:
        current_sandbox.reset(token)
