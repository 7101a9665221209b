"""`agentenv snapshot`."""

from datetime import timedelta

import click

from agentenv_host.plugin.client import path_of
from agentenv_host.plugin.commands import for_each, json_option, print_json, print_result, print_table, short_time
from agentenv_host.plugin.errors import ConflictError, NotFoundError
from agentenv_plugins.cli import selection
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.sandbox_commands import stored_option, wait_until_stored
from agentenv_plugins.cli.sizes import HOLDING_COLUMNS, holding_cells
from agentenv_plugins.cli.targets import complete_id, id_argument


@click.group()
def snapshot() -> None:
    """Keep a sandbox's state, to start from it or roll back to it."""


@snapshot.command()
@id_argument
@click.option("--name", help="NAME or NAME:TAG. An earlier snapshot of that name is replaced.")
@click.option("--disk-only", is_flag=True, help="Leave out the memory. Sandboxes made from it start with no process.")
@stored_option
@json_option
def create(sandbox_id: str, name: str | None, disk_only: bool, stored_within: int, as_json: bool) -> None:
    """Take a snapshot, and print its id. The sandbox runs on."""
    client, body = Client(), {"name": name, "memory": not disk_only}
    taken = client.call("POST", client.sandbox_path(sandbox_id, "snapshots"), body)
    print_result(taken, taken["snapshotID"], as_json=as_json)
    wait_until_stored(client, path_of("snapshots", taken["snapshotID"]), stored_within)


@snapshot.command()
@click.option("--sandbox", metavar="ID", shell_complete=complete_id, help="Only those of this sandbox.")
@selection.metadata_option
@selection.age_option
@click.option("--size", is_flag=True, help="Add columns for what each holds, and what its deletion would free.")
@json_option
def ls(sandbox: str | None, metadata: dict[str, str], older_than: timedelta | None, size: bool, as_json: bool) -> None:
    """List the snapshots, newest first. Each has the metadata of its sandbox."""
    client = Client()
    sandbox_id = None if sandbox is None else client.sandbox_id(sandbox)
    snapshots = selection.with_metadata(client, "/snapshots", metadata, sandboxID=sandbox_id)
    snapshots = selection.older(snapshots, "createdAt", older_than)
    if as_json:
        print_json(snapshots)
    else:
        rows = (
            [item["snapshotID"], item["sandboxID"], short_time(item["createdAt"])]
            + (holding_cells(item) if size else [])
            for item in snapshots
        )
        print_table(["SNAPSHOT", "SANDBOX", "TAKEN", *(HOLDING_COLUMNS if size else [])], rows)


@snapshot.command()
@click.argument("snapshots", metavar="SNAPSHOT...", nargs=-1, required=True)
@json_option
def rm(snapshots: tuple[str, ...], as_json: bool) -> None:
    """Delete snapshots; without a tag, every tag. Sandboxes that came from them are not affected."""

    def delete(name: str) -> None:
        """The route deletes templates too, so only what is listed as a snapshot is sent there."""
        listed = (item["snapshotID"] for item in client.list_all("/snapshots", name=name))
        if not (doomed := [each for each in listed if name in (each, each.rpartition(":")[0])]):
            if name.strip(":"):
                client.call("GET", path_of("snapshots", name))  # unless it is a template, the refusal names the nearest
            raise NotFoundError(f"there is no snapshot {name!r}", hint="for a template, use agentenv template rm")
        for each in doomed:
            client.call("DELETE", path_of("templates", each))

    client = Client()
    for_each(snapshots, delete, as_json=as_json)


@snapshot.command()
@selection.metadata_option
@selection.age_option
@selection.dry_run_option
@json_option
def prune(metadata: dict[str, str], older_than: timedelta | None, dry_run: bool, as_json: bool) -> None:
    """Delete the snapshots of some metadata or age, and print their names."""

    def delete(name: str) -> None:
        """A long prune gives a trainer time to reuse a name."""
        for item in client.list_all("/snapshots", name=name):
            if item["createdAt"] != taken_at[name]:
                raise ConflictError(f"snapshot {name!r} has just been taken anew, and is kept")
            client.call("DELETE", path_of("templates", name))

    if not (metadata or older_than):
        raise click.UsageError("give --metadata, --older-than or both")
    client = Client()
    found = selection.older(selection.to_delete(client, "/snapshots", "snapshot", metadata), "createdAt", older_than)
    taken_at = {item["snapshotID"]: item["createdAt"] for item in found}
    selection.delete_each(list(taken_at), delete, dry_run=dry_run, as_json=as_json)
