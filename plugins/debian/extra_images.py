"""The root disks of the templates that only some hosts want: `base` with more in it, as image archives."""

import hashlib
import io
import json
import shutil
import tarfile
import tomllib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from agentenv_plugins.debian import base_image, packages
from agentenv_plugins.debian.build_cache import GUEST_SOURCES, cached, digest_sources
from agentenv_plugins.debian.wheels import download_wheels

# Raise this when a change to the building code alters the images.
VERSION = 1

RECIPES = GUEST_SOURCES / "recipes"


def docker_archive(cache: Path, report: Callable[[str], None]) -> AbstractContextManager[Path]:
    """With Debian's Docker, Compose and Buildx."""

    def install(scratch: Path, layer: Path) -> None:
        report("Installing Debian and Docker")
        packages.install_system(_packages(base_image.RECIPE, recipe), _script(scratch, script), layer)

    recipe, script = RECIPES / "docker.toml", RECIPES / "docker.sh"
    return _archive(cache / "docker", [recipe, script], install)


def code_interpreter_archive(cache: Path, report: Callable[[str], None]) -> AbstractContextManager[Path]:
    """With Jupyter's kernel, the usual libraries for data, and our server."""

    def install(scratch: Path, layer: Path) -> None:
        report("Downloading Jupyter's kernel and the libraries")
        download_wheels(wheels, (files := scratch / "files") / "wheels")
        (files / server.name).mkdir()
        for module in modules:
            shutil.copyfile(module, files / server.name / module.name)
        report("Installing Debian and those")
        packages.install_system(_packages(base_image.RECIPE), _script(scratch, script), layer, files)

    wheels, script = RECIPES / "code-interpreter.txt", RECIPES / "code-interpreter.sh"
    modules = list((server := GUEST_SOURCES / "code_interpreter").glob("*.py"))
    return _archive(cache / "code-interpreter", [wheels, script, *modules], install)


@contextmanager
def _archive(folder: Path, sources: list[Path], install: Callable[[Path, Path], None]) -> Iterator[Path]:
    """Builds or reuses it. It is in the format of `docker save`."""

    def build(output: Path, scratch: Path) -> None:
        install(scratch, layer := scratch / "layer.tar")
        _write_archive(layer, output / name)

    name, sources = f"{folder.name}.tar", [base_image.RECIPE, base_image.SCRIPT, *sources]
    with cached(folder, digest_sources(f"{packages.SUITE} {VERSION}", sources), build) as result:
        yield result / name


def _packages(*recipes: Path) -> list[str]:
    return [name for recipe in recipes for name in tomllib.loads(recipe.read_text())["packages"]]


def _script(scratch: Path, after_base: Path) -> Path:
    (script := scratch / "finish.sh").write_text(base_image.SCRIPT.read_text() + after_base.read_text())
    return script


def _write_archive(layer: Path, path: Path) -> None:
    with layer.open("rb") as file:
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"]}
    documents = {
        "config.json": {"os": "linux", "architecture": "amd64", "config": {"User": "user"}, "rootfs": rootfs},
        "manifest.json": [{"Config": "config.json", "Layers": [layer.name]}],
    }
    with tarfile.open(path, "w") as archive:
        archive.add(layer, layer.name)
        for name, document in documents.items():
            header, content = tarfile.TarInfo(name), json.dumps(document).encode()
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
