"""`agentenv snapshot`."""

import click

from agentenv_host.cli.client import Client, path_of
from agentenv_host.cli.output import json_option, print_json, print_result, print_table, short_time
from agentenv_host.cli.sandbox_commands import for_each, id_argument


@click.group()
def snapshot() -> None:
    """Keep a sandbox's state, to start from it or roll back to it."""


@snapshot.command()
@id_argument
@click.option("--name", help="NAME or NAME:TAG. An earlier snapshot of that name is replaced.")
@click.option("--disk-only", is_flag=True, help="Leave out the memory. Sandboxes made from it boot.")
@json_option
def create(sandbox_id: str, name: str | None, disk_only: bool, as_json: bool) -> None:
    """Take a snapshot, and print its id. The sandbox runs on."""
    client, body = Client(), {"name": name, "memory": not disk_only}
    taken = client.call("POST", client.sandbox_path(sandbox_id, "snapshots"), body)
    print_result(taken, taken["snapshotID"], as_json=as_json)


@snapshot.command()
@click.option("--sandbox", metavar="ID", help="Only those of this sandbox (its whole id).")
@json_option
def ls(sandbox: str | None, as_json: bool) -> None:
    """List the snapshots, newest first."""
    snapshots = Client().list_all("/snapshots", sandboxID=sandbox)
    if as_json:
        print_json(snapshots)
    else:
        rows = ([item["snapshotID"], item["sandboxID"], short_time(item["createdAt"])] for item in snapshots)
        print_table(["SNAPSHOT", "SANDBOX", "TAKEN"], rows)


@snapshot.command()
@click.argument("snapshots", metavar="SNAPSHOT...", nargs=-1, required=True)
@json_option
def rm(snapshots: tuple[str, ...], as_json: bool) -> None:
    """Delete snapshots. Sandboxes that came from them are not affected."""
    client = Client()
    for_each(snapshots, lambda name: client.call("DELETE", path_of("templates", name)), as_json=as_json)


COMMANDS = (snapshot,)
