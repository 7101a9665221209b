"""The root disk of the `base` template: a small Debian with the account and tools that E2B clients expect."""

import tomllib
from collections.abc import Callable
from pathlib import Path

from agentenv_host.plugin.filesystem import Filesystem
from agentenv_plugins.debian import packages
from agentenv_plugins.debian.build_cache import GUEST_SOURCES, cached, digest_sources

# Raise this when a change to the building code alters the image.
VERSION = 1

RECIPE = GUEST_SOURCES / "recipes" / "base.toml"
SCRIPT = GUEST_SOURCES / "recipes" / "base.sh"
IMAGE_NAME = "base.ext4"


def base_digest() -> str:
    """Changes whenever the image has to be built again."""
    return digest_sources(f"{packages.SUITE} {VERSION}", [RECIPE, SCRIPT])


def build_base_image(cache: Path, filesystem: Filesystem, report: Callable[[str], None]) -> Path:
    """Build or reuse the raw sparse image. It belongs to the cache: do not write to it."""

    def build(output: Path, scratch: Path) -> None:
        recipe = tomllib.loads(RECIPE.read_text())
        report("Installing Debian for the base image")
        tar = scratch / "base.tar"
        packages.install_system(recipe["packages"], SCRIPT, tar)

        report(f"Converting the base image to {filesystem.name}")
        with tar.open("rb") as stream:
            filesystem.make_image(output / IMAGE_NAME, recipe["disk_gib"] << 30, stream)

    with cached(cache / "base", base_digest(), build) as folder:
        return folder / IMAGE_NAME
