"""Commands that show sandboxes over time. With --json they print an object a line."""

import itertools
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

import click

from agentenv_host.plugin.client import RefusedError, path_of
from agentenv_host.plugin.commands import json_option, print_json_line, print_table, short_time
from agentenv_host.plugin.text import printable
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.sizes import short_size
from agentenv_plugins.cli.targets import complete_id, id_argument

POLL_INTERVAL_S = 0.25

_follow_option = click.option("-f", "--follow", is_flag=True, help="Go on printing new ones.")


def _entries(client: Client, path: str, query: dict[str, str], *, follow: bool, of: str | None) -> Iterator[Any]:
    """Following stops once the sandbox `of` has ended."""
    while True:
        is_last_round = not follow or (of is not None and _has_ended(client, of))
        while entries := client.call("GET", f"{path}?{urlencode(query)}"):
            yield from entries
            query["after"] = entries[-1]["timestamp"]
        if is_last_round:
            return
        time.sleep(POLL_INTERVAL_S)


def _has_ended(client: Client, sandbox_id: str) -> bool:
    try:
        client.call("GET", path_of("sandboxes", sandbox_id))
    except RefusedError as error:
        if error.status != 404:
            raise
        return True
    return False


@click.command()
@id_argument
@_follow_option
@json_option
def logs(sandbox_id: str, follow: bool, as_json: bool) -> None:
    """Print the end of a sandbox's console, even after it has crashed."""
    client = Client()
    sandbox_id = client.sandbox_id(sandbox_id)
    for entry in _entries(client, path_of("sandboxes", sandbox_id, "console"), {}, follow=follow, of=sandbox_id):
        if as_json:
            print_json_line(entry)
        else:
            click.echo(printable(entry["line"].expandtabs()))


@click.command()
@click.argument("sandbox_id", metavar="[ID]", required=False, shell_complete=complete_id)
@_follow_option
@json_option
def events(sandbox_id: str | None, follow: bool, as_json: bool) -> None:
    """Print the recent changes of state, of one sandbox or of all."""
    client = Client()
    query = {} if sandbox_id is None else {"sandboxID": client.sandbox_id(sandbox_id)}
    for event in _entries(client, "/events", query, follow=follow, of=query.get("sandboxID")):
        if as_json:
            print_json_line(event)
        else:
            why = " ({reason}: {detail})".format(**event["ending"]) if event["ending"] else ""
            click.echo(printable(f"{short_time(event['timestamp'])}  {event['sandboxID']}  {event['state']}{why}"))


@click.command()
@click.option("-d", "--delay", type=click.FloatRange(0.1, 86400), default=2.0, show_default=True, metavar="SECONDS")
@click.option("-n", "--count", type=click.IntRange(1), help="Stop after so many. Off a terminal the default is 1.")
@click.option("--disk", is_flag=True, help="Add a column for what each has written since its last capture.")
@json_option
def top(delay: float, count: int | None, disk: bool, as_json: bool) -> None:
    """Show what each running sandbox takes of the host, busiest first."""
    client, live = Client(), sys.stdout.isatty() and not as_json
    before, before_at = client.call("GET", "/nodes/self/sandboxes"), time.monotonic()
    for number in range(count or 1) if count or not live else itertools.count():
        time.sleep(delay if number else min(delay, 0.5))
        sandboxes, at = client.call("GET", "/nodes/self/sandboxes"), time.monotonic()
        earlier_s = {item["sandboxID"]: item["cpuSeconds"] for item in before}
        for item in sandboxes:
            used_s = max(item["cpuSeconds"] - earlier_s.get(item["sandboxID"], 0), 0)
            item["cpuPercent"] = round(100 * used_s / (at - before_at), 1)
        sandboxes.sort(key=lambda item: (-item["cpuPercent"], -item["privateBytes"]))
        node, before, before_at = client.call("GET", "/nodes/self"), sandboxes, at
        if as_json:
            print_json_line({"node": node, "sandboxes": sandboxes})
        else:
            click.clear()
            shown = sandboxes[: max(shutil.get_terminal_size().lines - 5, 1)] if live else sandboxes
            _print_screen(node, shown, disk=disk)


def _print_screen(node: Mapping[str, Any], sandboxes: list[Any], *, disk: bool) -> None:
    states = {"running": "", "hibernated": "Hibernated", "paused": "Paused", "waiting": "Waiting"}
    counts = ", ".join(f"{node[f'sandbox{key}Count']} {state}" for state, key in states.items())
    sizes = ", ".join(f"{short_size(node['memory'][f'{use}Bytes'])} {use}" for use in ("promised", "used", "free"))
    click.echo(
        f"Host {node['id']}, {node['status']}: {counts}\nMemory: {sizes}; pressure {node['memory']['pressure']}\n"
    )
    print_table(
        ["ID", "STATE", "CPU%", "PRIVATE", "MIB", "REQUESTS", "TEMPLATE", *(["WRITTEN"] if disk else [])],
        (
            [
                *(item[key] for key in ("sandboxID", "state", "cpuPercent")),
                short_size(item["privateBytes"]),
                *(item[key] for key in ("memoryMB", "openRequests", "templateID")),
                *([short_size(item["writtenBytes"])] if disk else []),
            ]
            for item in sandboxes
        ),
    )
