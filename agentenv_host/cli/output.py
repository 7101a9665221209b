"""What the built-in commands print, besides that which plugins' commands share."""

import json

import click

from agentenv_host.plugin.commands import json_option, print_fields, print_json, print_table
from agentenv_host.plugin.text import printable

__all__ = ["json_option", "print_fields", "print_json", "print_table", "printable"]


def print_json_line(value: object) -> None:
    """For a command that goes on printing."""
    click.echo(json.dumps(value))


def print_result(value: object, text: str | None = None, *, as_json: bool) -> None:
    if as_json:
        print_json(value)
    elif text:
        click.echo(text)


def say(line: str) -> None:
    """Progress, which goes to standard error."""
    click.echo(printable(line.expandtabs().removesuffix("\r")), err=True)


def short_time(timestamp: str) -> str:
    return f"{timestamp[:10]} {timestamp[11:19]}Z"


def short_size(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 30):.1f} GiB" if size_bytes >= 1 << 30 else f"{size_bytes / (1 << 20):.1f} MiB"
