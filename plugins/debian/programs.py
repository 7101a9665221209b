"""Running the outside programs that image builds rely on."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from agentenv_host.plugin.errors import HostError

TAIL_LINES = 15


def search_path() -> str:
    """PATH with the sbin folders, which `su` and cron leave out."""
    return os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"


def run_program(argv: Sequence[str | Path], *, hint: str, env: Mapping[str, str] | None = None) -> None:
    """Run to the end, silently. `env` adds to this process's environment."""
    name = Path(argv[0]).name
    try:
        result = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PATH": search_path(), **(env or {})},
            umask=0o022,
        )
    except OSError as error:
        raise HostError(f"cannot run {name}: {error.strerror}", hint=hint) from error
    if result.returncode != 0:
        tail = "\n".join(result.stdout.decode(errors="replace").splitlines()[-TAIL_LINES:])
        raise HostError(f"{name} failed with status {result.returncode}:\n{tail}", hint=hint)
