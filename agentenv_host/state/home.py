"""The state folder: its lock, its API key and its id."""

import fcntl
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv_host.plugin.address import api_key_path
from agentenv_host.plugin.errors import ConflictError, InvalidError, host_failure
from agentenv_host.plugin.files import write_whole


class HomeInUseError(ConflictError):
    pass


@contextmanager
def exclusive_use(home: Path) -> Iterator[None]:
    """Make the home if need be, and keep every other agent and setup out of it."""
    with host_failure(f"use {home} as the home"):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "lock").touch(mode=0o600)  # whoever can read it can take it
        lock = (home / "lock").open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            hint = "stop it first, which leaves its sandboxes running, or set AGENTENV_HOME"
            raise HomeInUseError(f"another agent is using {home}", hint=hint) from None
        yield


def stored_api_key(home: Path) -> str:
    """Older E2B SDKs refuse a key of any other shape."""
    return _made_at_first_use(api_key_path(home), f"e2b_{secrets.token_hex(20)}")


def stored_node_id(home: Path) -> str:
    """Other nodes find a job by the first eight digits of its id, which are these."""
    if not re.fullmatch("[0-9a-f]{8}", node_id := _made_at_first_use(path := home / "node_id", secrets.token_hex(4))):
        raise InvalidError(f"{path} must hold eight hex digits in lower case", hint="delete it to get a new id")
    return node_id


def _made_at_first_use(path: Path, line: str) -> str:
    if not (path.exists() and path.stat().st_size):
        write_whole(path, f"{line}\n")
    return path.read_text().strip()
