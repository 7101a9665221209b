"""`agentenv key` and `agentenv teams`."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from agentenv_host.plugin.client import path_of
from agentenv_host.plugin.commands import (
    call_agent,
    for_each,
    json_option,
    print_json,
    print_result,
    print_table,
    say,
    short_time,
)

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_WHEN = "a date or time such as 2031-06-30 or 2031-06-30T18:00+02:00, a span such as 90d or 12h, or never"


def _end_date(context: click.Context, parameter: click.Parameter, text: str) -> str | None:
    if text == "never":
        return None
    try:
        if span := re.fullmatch("([0-9]+)([smhd])", text):
            return (datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])})).isoformat()
        given = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"give {_WHEN}") from None
    return given.replace(tzinfo=given.tzinfo or UTC).isoformat()


@click.group()
def key() -> None:
    """Make, list and revoke the API keys of teams."""


@key.command()
@click.option("--team", required=True, help="A team exists once it has a key.")
@click.option("--name", default="", help="Whose key it is, or what it is for. The audit log shows this.")
@click.option("--expires", default="never", metavar="WHEN", callback=_end_date, help=f"Its end, in UTC: {_WHEN}.")
@json_option
def create(team: str, name: str, expires: str | None, as_json: bool) -> None:
    """Make a key and print it. It cannot be shown again."""
    made = call_agent("POST", "/api-keys", {"team": team, "name": name, "expiresAt": expires})
    print_result(made, made["key"], as_json=as_json)
    if not as_json:
        say(f"Its id is {made['id']}. Keep the key now: the host has only its hash.")


@key.command()
@click.option("--team", help="Only this team's.")
@json_option
def ls(team: str | None, as_json: bool) -> None:
    """List keys, oldest first."""
    keys = [each for each in call_agent("GET", "/api-keys") if team in (None, each["team"])]
    if as_json:
        print_json(keys)
    else:
        print_table(["ID", "TEAM", "NAME", "KEY", "STATUS", "CREATED", "EXPIRES"], map(_key_row, keys))


@key.command()
@click.argument("key_id", metavar="ID")
@click.argument("when", callback=_end_date)
@json_option
def expire(key_id: str, when: str | None, as_json: bool) -> None:
    """Set a key's end date. WHEN is as for create's --expires."""
    print_result(call_agent("PATCH", path_of("api-keys", key_id), {"expiresAt": when}), as_json=as_json)


@key.command()
@click.argument("key_ids", metavar="ID...", nargs=-1, required=True)
@json_option
def revoke(key_ids: tuple[str, ...], as_json: bool) -> None:
    """End keys for good. Their teams keep all that they have."""
    for_each(key_ids, lambda key_id: call_agent("DELETE", path_of("api-keys", key_id)), as_json=as_json)


@click.command()
@json_option
def teams(as_json: bool) -> None:
    """Show what each team uses, and after a slash its quota."""
    found = call_agent("GET", "/teams")
    if as_json:
        print_json(found)
    else:
        print_table(["TEAM", "SANDBOXES", "WAITING", "VCPUS", "MEMORY MIB", "STORED MIB"], map(_team_row, found))


def _key_row(key: Mapping[str, Any]) -> list[object]:
    masked = f"{key['mask']['prefix']}...{key['mask']['maskedValueSuffix']}"
    times = short_time(key["createdAt"]), short_time(key["expiresAt"]) if key["expiresAt"] else "-"
    return [key["id"], key["team"], key["name"] or "-", masked, key["status"], *times]


def _team_row(team: Mapping[str, Any]) -> list[object]:
    def cell(name: str, unit: int = 1) -> str:
        return "/".join(str(-(-part[name] // unit)) for part in (team["use"], team["quota"]) if name in part)

    return [team["name"], *map(cell, ("sandboxes", "waiting", "vcpus", "memory_mib")), cell("stored_bytes", 1 << 20)]
