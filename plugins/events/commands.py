"""`agentenv webhook` and `agentenv history`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO
from urllib.parse import urlencode

import click

from agentenv_host.plugin.client import path_of
from agentenv_host.plugin.commands import (
    call_agent,
    for_each,
    json_option,
    print_json,
    print_result,
    print_table,
    short_time,
)

PREFIX = "sandbox.lifecycle."
KINDS = "created", "forked", "updated", "paused", "resumed", "checkpointed", "killed"
WEBHOOKS = "/events/webhooks"

_kinds_option = click.option(
    "--event", "kinds", type=click.Choice(KINDS), multiple=True, help="Only these events. It may be repeated."
)


def _secret_option(*, required: bool) -> Callable[[Any], Any]:
    words = "The file with the signing secret, or - for standard input."
    return click.option("--secret-file", type=click.File(), required=required, help=words)


@click.group()
def webhook() -> None:
    """Have sandboxes' lifecycle events sent to a URL."""


@webhook.command()
@click.argument("name")
@click.argument("url")
@_secret_option(required=True)
@_kinds_option
@json_option
def add(name: str, url: str, secret_file: TextIO, kinds: Sequence[str], as_json: bool) -> None:
    """Register one, and print its id."""
    added = call_agent("POST", WEBHOOKS, _fields(name, url, secret_file, kinds or KINDS))
    print_result(added, added["id"], as_json=as_json)


@webhook.command()
@json_option
def ls(as_json: bool) -> None:
    """List them, with how many events each is still owed."""
    backlog = {each.pop("webhookId"): each for each in call_agent("GET", "/events/backlog")}
    nothing = {"pending": 0, "lastFailure": None}
    found = [each | backlog.get(each["id"], nothing) for each in call_agent("GET", WEBHOOKS)]
    if as_json:
        print_json(found)
    else:
        print_table(["ID", "NAME", "URL", "EVENTS", "PENDING", "STATUS"], map(_webhook_row, found))


@webhook.command()
@click.argument("webhook_id", metavar="ID")
@click.option("--name")
@click.option("--url")
@_secret_option(required=False)
@_kinds_option
@click.option("--enable/--disable", "enabled", default=None, help="Disabling drops what it has not been sent yet.")
@json_option
def update(
    webhook_id: str,
    name: str | None,
    url: str | None,
    secret_file: TextIO | None,
    kinds: Sequence[str],
    enabled: bool | None,
    as_json: bool,
) -> None:
    """Change one. Its failed deliveries are tried again at once."""
    changes = _fields(name, url, secret_file, kinds) | {"enabled": enabled}
    print_result(call_agent("PATCH", WEBHOOKS + path_of(webhook_id), changes), as_json=as_json)


@webhook.command()
@click.argument("webhook_ids", metavar="ID...", nargs=-1, required=True)
@json_option
def rm(webhook_ids: Sequence[str], as_json: bool) -> None:
    """Delete them."""
    for_each(webhook_ids, lambda each: call_agent("DELETE", WEBHOOKS + path_of(each)), as_json=as_json)


@click.command()
@click.argument("sandbox_id", metavar="[SANDBOX]", required=False)
@_kinds_option
@click.option("--limit", type=click.IntRange(1, 100), default=100, show_default=True, help="How many.")
@click.option("--skip", type=click.IntRange(0), default=0, help="Leave out this many of the latest.")
@json_option
def history(sandbox_id: str | None, kinds: Sequence[str], limit: int, skip: int, as_json: bool) -> None:
    """List the latest stored lifecycle events, of all sandboxes or of the one with this whole id."""
    query = urlencode({"limit": limit, "offset": skip, "types": [PREFIX + kind for kind in kinds]}, doseq=True)
    path = "/events/sandboxes" + (path_of(sandbox_id) if sandbox_id else "")
    events = call_agent("GET", f"{path}?{query}")[::-1]
    if as_json:
        print_json(events)
    else:
        print_table(["TIME", "SANDBOX", "TEMPLATE", "EVENT", "DETAIL"], map(_event_row, events))


def _fields(name: str | None, url: str | None, secret_file: TextIO | None, kinds: Sequence[str]) -> dict[str, object]:
    secret = secret_file.read().rstrip("\r\n") if secret_file else None
    return {"name": name, "url": url, "signatureSecret": secret, "events": [PREFIX + kind for kind in kinds] or None}


def _webhook_row(found: Mapping[str, Any]) -> list[object]:
    kinds = [each.removeprefix(PREFIX) for each in found["events"]]
    status = (found["lastFailure"] or "ok") if found["enabled"] else "disabled"
    events = "all" if set(kinds) == set(KINDS) else ",".join(kinds)
    return [found["id"], found["name"], found["url"], events, found["pending"], status]


def _event_row(event: Mapping[str, Any]) -> list[object]:
    data, kind = event["eventData"], event["type"].removeprefix(PREFIX)
    detail = data.get("parent_sandbox_id" if kind == "forked" else "kill_reason") or data.get("snapshot_id", "-")
    return [short_time(event["timestamp"]), event["sandboxId"], event["sandboxTemplateId"], kind, detail]
