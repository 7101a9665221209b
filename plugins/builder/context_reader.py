"""Reads the Dockerfile of the build context in a tar. Run it with `python -m` and a `Task`.

It is a confined process of its own, whose root is its scratch folder. So no link in a context leads to a file of the
host, and no Dockerfile can take the agent's time or memory. It prints `Reading`s, one a line, and leaves the tar of
each COPY in that folder, named by its hash.
"""

import codecs
import functools
import hashlib
import os
import resource
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from agentenv_host.plugin import tree_archive
from agentenv_host.plugin.errors import AgentenvError, HostError, InvalidError, host_failure
from agentenv_host.plugin.manifest import Defaults
from agentenv_host.plugin.privileges import drop_root
from agentenv_host.plugin.text import read_text
from agentenv_plugins.builder.add_sources import AddSources
from agentenv_plugins.builder.build_context import BuildContext
from agentenv_plugins.builder.dockerfile import Options, translate
from agentenv_plugins.builder.recipe import Recipe
from agentenv_plugins.builder.uploads import CHUNK_BYTES, RESERVE_BYTES

CONTEXT = Path("/context")
DOWNLOADS = Path("/.agentenv-downloads")
MEMORY_BYTES = 1 << 30
MAX_DOCKERFILE_BYTES = 1 << 20


class Task(BaseModel):
    tar_fd: int
    folder: Path
    max_bytes: int
    processor_s: int


class Download(BaseModel):
    key: str
    url: str
    checksum: str


class Reading(BaseModel):
    asks_about: str | None = None
    """An image, whose defaults the agent then sends as a line. Any other reading is the last."""
    downloads: list[Download] = []
    recipe: Recipe | None = None
    warnings: list[str] = []
    error: str = ""
    is_hosts_fault: bool = False


def _confine(task: Task) -> None:
    for encoding in ("utf-8-sig", "utf-16"):  # nothing can be imported afterwards
        codecs.lookup(encoding)
    sys.path.clear()
    os.chroot(task.folder)
    os.chdir("/")
    os.chmod("/", 0o777)
    drop_root()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (task.processor_s,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _make_room(needed_bytes: int = 0) -> None:
    """The next file that is written cannot take what the disks of running guests need."""
    if (room_bytes := shutil.disk_usage("/").free - RESERVE_BYTES) <= needed_bytes:
        raise HostError("the host's disk has no room for the build context")
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@dataclass
class _SentSources(AddSources):
    """A host fetches no URL for a client. One whose file was not sent is noted, and stands for an empty file."""

    missing: dict[str, Download] = field(default_factory=dict)

    def download(self, url: str, checksum: str) -> tuple[str, Path]:
        key = hashlib.sha256(repr((url, checksum)).encode()).hexdigest()
        for sent in (DOWNLOADS / key).glob("*"):
            return sent.name, sent
        self.missing[key] = Download(key=key, url=url, checksum=checksum)
        (empty := self.folder / "empty").touch()
        return empty.name, empty

    def unpackable(self, path: Path) -> Path:
        _make_room()
        return super().unpackable(path)


@functools.cache
def _defaults_of(base: str) -> Defaults:
    print(Reading(asks_about=base).model_dump_json(), flush=True)
    return Defaults.model_validate_json(sys.stdin.readline())


def _read(task: Task) -> Reading:
    _make_room(os.fstat(task.tar_fd).st_size)
    CONTEXT.mkdir()
    chunks = iter(lambda: os.read(task.tar_fd, CHUNK_BYTES), b"")
    tree_archive.unpack(chunks, str(CONTEXT), max_bytes=task.max_bytes, keep_set_id=True)
    with suppress(FileNotFoundError):
        (CONTEXT / DOWNLOADS.name).rename(DOWNLOADS)
    dockerfile, warnings = CONTEXT / "Dockerfile", list[str]()
    sources = _SentSources(Path("/"), max_bytes=task.max_bytes)
    if not dockerfile.is_file():
        raise InvalidError("the build context has no Dockerfile, or that is a link that leads out of it")
    if dockerfile.stat().st_size > MAX_DOCKERFILE_BYTES:
        raise InvalidError(f"a Dockerfile may have {MAX_DOCKERFILE_BYTES >> 20} MiB")
    context = BuildContext(CONTEXT, dockerfile)
    recipe = translate(read_text(dockerfile), Options(context, sources, _defaults_of, warnings.append))
    if sources.missing:
        return Reading(downloads=list(sources.missing.values()))
    if sum(map(context.tar_bytes, recipe.uploads())) > 2 * task.max_bytes:
        message = f"the steps copy more than {2 * task.max_bytes >> 20} MiB of the build context in all"
        raise InvalidError(message, hint="see templates.disk_gib")
    for upload in recipe.uploads():
        _make_room()
        with host_failure("store the files of a COPY"), open(f"/{upload}", "wb") as tar:
            context.write_tar(upload, tar)
    return Reading(recipe=recipe, warnings=warnings)


def main() -> None:
    _confine(task := Task.model_validate_json(sys.argv[1]))
    try:
        reading = _read(task)
    except (AgentenvError, tree_archive.TreeError, OSError) as error:
        reading = Reading(
            error=str(error).encode(errors="replace").decode(), is_hosts_fault=isinstance(error, HostError)
        )
    except MemoryError:
        reading = Reading(error=f"reading the Dockerfile takes more than {MEMORY_BYTES >> 20} MiB of memory")
    print(reading.model_dump_json())


if __name__ == "__main__":
    main()
