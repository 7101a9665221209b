"""Fetching wheels for the guest's Python, with this host's pip and so with its mirror, proxy and certificates."""

import sys
from pathlib import Path

from agentenv_plugins.debian.programs import run_program

FOR_THE_GUEST = "--python-version=3.13", "--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"


def download_wheels(requirements: Path, folder: Path) -> None:
    """Exactly those that are listed, each checked against its hash. None of their code runs here."""
    options = "--only-binary=:all:", "--no-deps", "--require-hashes", *FOR_THE_GUEST
    run_program(
        [sys.executable, "-m", "pip", "download", *options, "--requirement", requirements, "--dest", folder],
        hint="it needs pip in the agent's Python, and a route to the package index; it honours pip's settings",
    )
