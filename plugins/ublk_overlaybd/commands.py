"""`agentenv layer`: inspects and exports overlaybd layer files, ours or upstream's. It needs no agent."""

import json
from pathlib import Path

import click

from agentenv_host.plugin.commands import json_option, print_json

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group()
def layer() -> None:
    """Look into overlaybd layer files: plain, compressed or in a tar."""


@layer.command()
@click.argument("file", type=_FILE)
@json_option
def inspect(file: Path, as_json: bool) -> None:
    """Describe a layer, after checking all of it."""
    from agentenv_plugins.ublk_overlaybd.layer_files import describe

    facts = describe(file)
    if as_json:
        print_json(facts)
        return
    for name, value in facts.items():
        click.echo(f"{name.replace('_', ' '):16}{json.dumps(value).strip(chr(34))}")  # escapes control characters


@layer.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=_FILE)
@click.option("-o", "--output", metavar="RAW", required=True, type=click.Path(dir_okay=False, path_type=Path))
def export(files: tuple[Path, ...], output: Path) -> None:
    """Write a stack of layers, lowest first, as a sparse raw disk image."""
    from agentenv_plugins.ublk_overlaybd.layer_files import flatten

    flatten(files, output)
