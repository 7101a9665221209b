"""Commands that show and free the disk of a running agent."""

from typing import Any

import click

from agentenv_host.plugin.commands import json_option, print_json, print_result, print_table
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.sizes import HOLDING_COLUMNS, holding_cells, short_size

_USES = {
    "templates": "Built and imported templates",
    "cache": "Pulled images, build steps and templates' memory",
    "snapshots": "What snapshots add to those",
    "volumes": "What volumes add to those",
    "sandboxes": "What the writes and captures of sandboxes add",
    "other": "Fetched chunks, uploads, and what setup made",
    "free": "On the home's filesystem",
}
_FREED_BY = {
    "freeableCacheBytes": "agentenv gc --all",
    "freeableSnapshotsBytes": "Deleting every snapshot",
    "sandboxesBytes": "Killing every sandbox",
}
LARGEST = 20


@click.command()
@click.option("-v", "--verbose", is_flag=True, help="Also what can be freed, and who holds the most.")
@json_option
def df(verbose: bool, as_json: bool) -> None:
    """Show what the host's disk is used for."""
    client = Client()
    sizes = client.call("GET", "/nodes/self/storage")
    if verbose:
        sizes["holders"] = _holders(client)
    if as_json:
        print_json(sizes)
        return
    uses = [use for use in _USES if use != "volumes" or sizes.get("volumesBytes")]
    print_table(["USE", "SIZE", ""], ([use, short_size(sizes[f"{use}Bytes"]), _USES[use]] for use in uses))
    if verbose:
        click.echo()
        print_table(["FREEABLE", "BY"], ([short_size(sizes[key]), how] for key, how in _FREED_BY.items()))
        click.echo()
        rows = ([each["kind"], each["id"], *holding_cells(each)] for each in sizes["holders"][:LARGEST])
        print_table(["KIND", "ID", *HOLDING_COLUMNS], rows)
        if (rest := len(sizes["holders"]) - LARGEST) > 0:
            click.echo(f"and {rest} more, which --json lists")


def _holders(client: Client) -> list[dict[str, Any]]:
    """Those of this host, first by what their deletion would free and then by what they share."""
    keys = "freeableBytes", "diskBytes", "memoryBytes"
    holders = [
        {"kind": kind, "id": item[f"{kind}ID"], **{key: item[key] for key in keys}}
        for kind, path in (("sandbox", "/nodes/self/storage/sandboxes"), ("snapshot", "/snapshots"))
        for item in client.list_all(path)
        if item["freeableBytes"] is not None
    ]
    return sorted(holders, key=lambda holder: [holder[key] or 0 for key in keys], reverse=True)


@click.command()
@click.option("--all", "everything", is_flag=True, help="Also all that can be pulled or made again, unless in use.")
@json_option
def gc(everything: bool, as_json: bool) -> None:
    """Delete cached build steps and idle uploads. No template, snapshot or sandbox is lost."""
    reply = Client().call("POST", "/nodes/self/gc", {"all": everything})
    print_result(reply, f"Freed {short_size(reply['freedBytes'])}.", as_json=as_json)
