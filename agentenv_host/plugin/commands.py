"""For a plugin's click commands, which it names in the entry point group `agentenv.commands`.

`agentenv --help` imports them all, so they should import anything heavy only when they run.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from agentenv_host.plugin.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def call_agent(method: str, path: str, body: object = None) -> Any:
    """A request to the agent that the built-in commands use. Returns its JSON reply, or raises AgentenvError."""
    from agentenv_host.cli.client import Client

    return Client().call(method, path, body)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is cut or wrapped, so that ids can be copied."""
    cells = [list(columns), *([printable(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        click.secho(line, bold=number == 0)


def print_fields(fields: Mapping[str, object]) -> None:
    """A line for each value. Those of a nested table have its name in front of theirs."""
    print_table(["FIELD", "VALUE"], _flattened(fields, ""))


def _flattened(fields: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)
