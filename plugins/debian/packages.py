"""Fetching Debian's packages, with their signatures checked, on any Debian or Ubuntu host."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from agentenv_host.plugin.errors import HostError
from agentenv_plugins.debian.programs import run_program, search_path

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
PACKAGE_OF_PROGRAM = {"mke2fs": "e2fsprogs", "mmdebstrap": "mmdebstrap"}


def missing_tools() -> list[str]:
    """The Debian packages that building the guest files and the base image needs, and this host lacks."""
    path = search_path()
    missing = [package for name, package in PACKAGE_OF_PROGRAM.items() if not shutil.which(name, path=path)]
    return missing if KEYRING.exists() else ["debian-archive-keyring", *missing]


def extract_packages(packages: Sequence[str], folder: Path) -> None:
    """Unpack the packages and all they depend on into a new folder, running none of their scripts."""
    _mmdebstrap(packages, folder, "--variant=extract", "--format=directory")


def install_system(packages: Sequence[str], script: Path, tar: Path, files: Path | None = None) -> None:
    """Install a minimal system and the packages, run the shell script inside it, and save it as a tar.

    The script finds a copy of the folder `files` at /tmp/files.
    """
    hooks = [f'cp -r {shlex.quote(str(files))} "$1/tmp/files"'] if files else []
    hooks.append(f'chroot "$1" sh -eu < {shlex.quote(str(script))}')
    _mmdebstrap(packages, tar, "--variant=minbase", "--format=tar", *(f"--customize-hook={hook}" for hook in hooks))


def _mmdebstrap(packages: Sequence[str], target: Path, *options: str) -> None:
    if missing := missing_tools():
        raise HostError("this host lacks tools for building images", hint=f"apt install {' '.join(missing)}")
    # In a mount namespace of its own, not even a killed build can leave /dev mounted in a folder that we
    # are going to delete.
    argv = ["mmdebstrap", "--mode=unshare", f"--keyring={KEYRING}", f"--include={','.join(packages)}"]
    run_program(
        [*argv, *options, SUITE, target],
        env={"TMPDIR": str(target.parent)},  # /tmp may be small, or mounted noexec
        hint="it needs root, 2 GiB of free space and a route to Debian's mirror; it honours http_proxy",
    )
