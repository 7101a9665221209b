"""The root disk of the `base` template: a small Debian with the account and tools that E2B clients expect."""

import tomllib
from collections.abc import Callable
from pathlib import Path

from agentenv_host.setup import debian
from agentenv_host.setup.build_cache import GUEST_SOURCES, cached, digest_sources
from agentenv_host.templates import ext4

# Raise this when a change to the building code alters the image.
VERSION = 1

RECIPE = GUEST_SOURCES / "recipes" / "base.toml"
SCRIPT = GUEST_SOURCES / "recipes" / "base.sh"
IMAGE_NAME = "base.ext4"


def base_digest() -> str:
    """Changes whenever the image has to be built again."""
    return digest_sources(f"{debian.SUITE} {VERSION}", [RECIPE, SCRIPT])


def build_base_image(cache: Path, report: Callable[[str], None]) -> Path:
    """Build or reuse the raw sparse image. It belongs to the cache: do not write to it."""

    def build(output: Path, scratch: Path) -> None:
        recipe = tomllib.loads(RECIPE.read_text())
        report("Installing Debian for the base image")
        tar = scratch / "base.tar"
        debian.install_system(recipe["packages"], SCRIPT, tar)

        report("Converting the base image to ext4")
        ext4.format_image(output / IMAGE_NAME, recipe["disk_gib"] << 30)
        with tar.open("rb") as stream:
            ext4.apply_tar(output / IMAGE_NAME, stream)

    with cached(cache / "base", base_digest(), build) as folder:
        return folder / IMAGE_NAME
