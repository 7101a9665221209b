"""The options that select sandboxes or snapshots by metadata and age, and those that are written KEY=VALUE."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote

import click

from agentenv_host.plugin.commands import for_each, pairs_option
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.text import printable
from agentenv_plugins.cli.client import Client

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _age(context: click.Context, parameter: click.Parameter, text: str | None) -> timedelta | None:
    """Zero is refused: it would select everything, and is what a script's arithmetic makes of an unset variable."""
    if text is None:
        return None
    if not (parts := re.fullmatch("([1-9][0-9]{0,7})([smhd])", text)):
        raise click.BadParameter(f"write a whole number above zero and a unit, as in 90s, 30m, 12h or 7d, not {text!r}")
    return timedelta(**{_UNITS[parts[2]]: int(parts[1])})


metadata_option = pairs_option("-m", "--metadata", help="Only those with this metadata. If repeated, with all of it.")
age_option = click.option("--older-than", metavar="AGE", callback=_age, help="Only those older than 90s, 12h, 7d...")
dry_run_option = click.option("--dry-run", is_flag=True, help="Print what is selected, and leave it.")


def metadata_filter(metadata: Mapping[str, str]) -> str:
    """For the query, which encodes it a third time, as the SDKs do."""
    return "&".join("=".join(quote(quote(word, errors="replace")) for word in pair) for pair in metadata.items())


def with_metadata(client: Client, path: str, metadata: Mapping[str, str], **filters: str | None) -> list[Any]:
    return having(metadata, client.list_all(path, metadata=metadata_filter(metadata), **filters))


def having(metadata: Mapping[str, str], items: Sequence[Any]) -> list[Any]:
    """For a list that the agent has been asked to filter, since an older one ignores a filter that it lacks."""
    return [item for item in items if metadata.items() <= item.get("metadata", {}).items()]


def older(items: Sequence[Any], time_field: str, age: timedelta | None) -> list[Any]:
    now = datetime.now(UTC)
    return [item for item in items if not age or now - datetime.fromisoformat(item[time_field]) > age]


def to_delete(client: Client, path: str, noun: str, metadata: Mapping[str, str]) -> list[Any]:
    """Metadata that nothing has is taken for a typo."""
    if not (items := with_metadata(client, path, metadata)) and metadata:
        wanted = " ".join(f"{key}={value}" for key, value in metadata.items())
        raise NotFoundError(f"no {noun} has the metadata {wanted}")
    return items


def delete_each(targets: Sequence[str], delete: Callable[[str], object], *, dry_run: bool, as_json: bool) -> None:
    """Prints each, since the user has not named them."""

    def one(target: str) -> None:
        if not dry_run:
            delete(target)
        if not as_json:
            click.echo(printable(target))

    for_each(targets, one, as_json=as_json)
