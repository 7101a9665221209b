"""`agentenv volume`."""

import json
import shutil
import sys
from typing import Any, BinaryIO
from urllib.parse import urlencode

import click

from agentenv_host.plugin.client import AgentClient, Content, path_of
from agentenv_host.plugin.commands import (
    call_agent,
    for_each,
    json_option,
    print_fields,
    print_json,
    print_result,
    print_table,
    short_time,
)
from agentenv_host.plugin.errors import NotFoundError

CHUNK_BYTES = 1 << 20


@click.group()
def volume() -> None:
    """Keep data beyond a sandbox's life. `agentenv create --volume` mounts one."""


@volume.command()
@click.argument("name")
@click.option("--size-mib", type=int, help="Of an empty one, instead of volumes.size_gib.")
@click.option("--image", help="Start with the files of this image, template or snapshot.")
@click.option("--from", "source", metavar="VOLUME", help="Start as a copy of this volume.")
@json_option
def create(name: str, size_mib: int | None, image: str | None, source: str | None, as_json: bool) -> None:
    """Make a volume, and print its id."""
    made = call_agent("POST", "/volumes", {"name": name, "sizeMB": size_mib, "image": image, "fromVolume": source})
    print_result(made, made["volumeID"], as_json=as_json)


@volume.command()
@json_option
def ls(as_json: bool) -> None:
    """List the volumes, and who has each mounted."""
    volumes = call_agent("GET", "/volumes")
    if as_json:
        print_json(volumes)
        return
    rows = [
        (v["name"], v["volumeID"], v["sizeMB"], short_time(v["createdAt"]), v["writer"] or "", len(v["readers"]))
        for v in volumes
    ]
    print_table(["NAME", "ID", "MIB", "CREATED", "WRITER", "READERS"], rows)


@volume.command()
@click.argument("name", metavar="VOLUME")
@json_option
def inspect(name: str, as_json: bool) -> None:
    """Describe a volume, with the token for its contents."""
    (print_json if as_json else print_fields)(call_agent("GET", _path(name)))


@volume.command()
@click.argument("names", metavar="VOLUME...", nargs=-1, required=True)
@json_option
def rm(names: tuple[str, ...], as_json: bool) -> None:
    """Delete volumes that no sandbox has mounted."""
    for_each(names, lambda name: call_agent("DELETE", _path(name)), as_json=as_json)


@volume.command()
@click.argument("name", metavar="VOLUME")
@json_option
def release(name: str, as_json: bool) -> None:
    """Take a volume back from a node that is gone for good. The writes that only it has are given up."""
    print_result(call_agent("POST", f"{_path(name)}/release"), as_json=as_json)


@volume.command()
@click.argument("name", metavar="VOLUME")
@click.argument("path", default="/")
@click.option("--depth", type=click.IntRange(1, 10), default=1, help="How many levels to list.")
@json_option
def files(name: str, path: str, depth: int, as_json: bool) -> None:
    """List a directory of a volume."""
    with _content("GET", name, "dir", path=path, depth=depth) as reply:
        entries = json.load(reply)
    if as_json:
        print_json(entries)
        return
    rows = [(e["type"], f"{e['mode']:04o}", f"{e['uid']}:{e['gid']}", e["size"], e["path"]) for e in entries]
    print_table(["TYPE", "MODE", "OWNER", "BYTES", "PATH"], rows)


@volume.command()
@click.argument("name", metavar="VOLUME")
@click.argument("path")
def cat(name: str, path: str) -> None:
    """Write a file of a volume to standard output."""
    with _content("GET", name, "file", path=path) as reply:
        shutil.copyfileobj(reply, sys.stdout.buffer, CHUNK_BYTES)


@volume.command()
@click.argument("name", metavar="VOLUME")
@click.argument("path")
@click.argument("source", metavar="[FILE]", type=click.File("rb"), default="-")
@json_option
def put(name: str, path: str, source: BinaryIO, as_json: bool) -> None:
    """Store FILE, or standard input, at PATH. It makes the parents, and replaces a file that is there."""
    with _content("PUT", name, "file", iter(lambda: source.read(CHUNK_BYTES), b""), path=path, force=True) as reply:
        print_result(json.load(reply), as_json=as_json)


def _path(name: str) -> str:
    """A name comes before an id."""
    volumes = call_agent("GET", "/volumes")
    if not (found := [each for field in ("name", "volumeID") for each in volumes if each[field] == name]):
        raise NotFoundError(f"there is no volume named {name!r}", hint="see agentenv volume ls")
    return path_of("volumes", found[0]["volumeID"])


def _content(method: str, name: str, kind: str, content: Content = None, **query: object) -> Any:
    found = call_agent("GET", _path(name))
    path = f"{path_of('volumecontent', found['volumeID'], kind)}?{urlencode(query)}"
    return AgentClient().request(method, path, {"Authorization": f"Bearer {found['token']}"}, content)
