"""Commands that act on the sandboxes of a running agent. An ID may be cut to any prefix that is unique."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

import click

from agentenv_host.plugin.client import RefusedError, path_of
from agentenv_host.plugin.commands import (
    for_each,
    json_option,
    print_fields,
    print_json,
    print_result,
    print_table,
    say,
    short_time,
)
from agentenv_host.plugin.create_options import create_body, create_options
from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.cli import selection
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.targets import complete_id, id_argument, ids_argument

_timeout_option = click.option(
    "--timeout", type=int, default=300, show_default=True, metavar="SECONDS", help="How long it may then run."
)
stored_option = click.option(
    "--stored-within",
    type=click.IntRange(0, 3600),
    default=0,
    metavar="SECONDS",
    help="Wait until it is in the snapshot store.",
)
_from_disk_option = click.option(
    "--from-disk", is_flag=True, help="Boot from the snapshot's disk, as after a power cut, and leave its memory."
)
_state_option = click.option("--state", type=click.Choice(["running", "paused"]), help="Only those in this state.")


def wait_until_stored(client: Client, path: str, patience_s: int) -> None:
    if patience_s and not client.call("GET", f"{path}?waitForStored={patience_s}")["stored"]:
        raise AgentenvError(f"it is saved on its host, but not in the snapshot store after {patience_s} s")


def _post_to_each(prefixes: Sequence[str], action: str, body: object, *, as_json: bool) -> None:
    client = Client()
    for_each(prefixes, lambda prefix: client.call("POST", client.sandbox_path(prefix, action), body), as_json=as_json)


@click.command()
@click.argument("template", default="base")
@_timeout_option
@_from_disk_option
@create_options
@json_option
def create(template: str, timeout: int, from_disk: bool, as_json: bool, **options: Any) -> None:
    """Start a sandbox from a template or snapshot, and print its id."""
    sandbox = Client().call(
        "POST", "/v2/sandboxes", create_body(template, timeout, options) | {"memory": not from_disk}
    )
    print_result(sandbox, sandbox["sandboxID"], as_json=as_json)


@click.command()
@click.option("--ended", is_flag=True, help="Instead, the last 1,000 that have ended, and why.")
@selection.metadata_option
@selection.age_option
@_state_option
@json_option
def ls(ended: bool, metadata: dict[str, str], older_than: timedelta | None, state: str | None, as_json: bool) -> None:
    """List the sandboxes, newest first."""
    if ended and (older_than or state):
        raise click.UsageError("--ended goes with neither --older-than nor --state")
    client = Client(partial_lists=True)
    if ended:
        query = {"limit": 1000} | ({"metadata": selection.metadata_filter(metadata)} if metadata else {})
        sandboxes = selection.having(metadata, client.call("GET", f"/endings?{urlencode(query)}"))
    else:
        sandboxes = selection.with_metadata(client, "/v2/sandboxes", metadata, state=state)
        sandboxes = selection.older(sandboxes, "startedAt", older_than)
    if as_json:
        print_json(sandboxes)
    elif ended:
        print_table(["ID", "TEMPLATE", "ENDED", "REASON", "HOST'S FAULT", "DETAIL"], map(_ended_row, sandboxes))
    else:
        print_table(["ID", "STATE", "TEMPLATE", "VCPU", "MIB", "STARTED", "ENDS"], map(_row, sandboxes))
    for node_id in sorted(client.unanswered_nodes):
        say(f"Warning: node {node_id} is not answering, so its sandboxes are left out")


def state_of(sandbox: Mapping[str, Any]) -> str:
    return "hibernated" if sandbox["hibernated"] else str(sandbox["state"])


def _row(item: Mapping[str, Any]) -> list[object]:
    ends = item["endAt" if item["state"] == "running" else "expiresAt"]
    given = [item[key] for key in ("templateID", "cpuCount", "memoryMB")]
    return [item["sandboxID"], state_of(item), *given, short_time(item["startedAt"]), short_time(ends) if ends else "-"]


def _ended_row(item: Mapping[str, Any]) -> list[object]:
    why = item["reason"], "yes" if item["hostFault"] else "no", item["detail"]
    return [item["sandboxID"], item["templateID"], short_time(item["endedAt"]), *why]


@click.command()
@id_argument
@json_option
def inspect(sandbox_id: str, as_json: bool) -> None:
    """Describe a sandbox, or how it ended. Its tokens are shown only with --json."""
    client = Client()
    path = client.sandbox_path(sandbox_id)
    try:
        sandbox = client.call("GET", path)
    except RefusedError as error:
        if error.status != 404:
            raise
        sandbox = {"state": "ended"} | client.call("GET", f"{path}/ending")
    if as_json:
        print_json(sandbox)
    else:
        print_fields({name: value for name, value in sandbox.items() if not name.endswith("AccessToken")})


@click.command()
@click.argument("sandbox_ids", metavar="[ID]...", nargs=-1, shell_complete=complete_id)
@selection.metadata_option
@selection.age_option
@_state_option
@selection.dry_run_option
@json_option
def kill(
    sandbox_ids: tuple[str, ...],
    metadata: dict[str, str],
    older_than: timedelta | None,
    state: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """End sandboxes, running or paused, and delete their state.

    Name them, or else select them by metadata or age, and their ids are printed.
    """

    def kill_unless_ended(sandbox_id: str) -> None:
        try:
            client.call("DELETE", path_of("sandboxes", sandbox_id))
        except RefusedError as error:
            if error.status != 404:
                raise

    if bool(sandbox_ids) == bool(metadata or older_than) or (sandbox_ids and (state or dry_run)):
        raise click.UsageError("give either IDs, or --metadata or --older-than, perhaps with --state and --dry-run")
    client = Client()
    if sandbox_ids:
        for_each(sandbox_ids, lambda prefix: client.call("DELETE", client.sandbox_path(prefix)), as_json=as_json)
        return
    found = selection.older(selection.to_delete(client, "/v2/sandboxes", "sandbox", metadata), "startedAt", older_than)
    selected = [item["sandboxID"] for item in found if state in (None, item["state"])]
    selection.delete_each(selected, kill_unless_ended, dry_run=dry_run, as_json=as_json)


@click.command()
@ids_argument
@click.option("--disk-only", is_flag=True, help="Drop the memory. The sandbox reboots when it is resumed.")
@stored_option
@json_option
def pause(sandbox_ids: tuple[str, ...], disk_only: bool, stored_within: int, as_json: bool) -> None:
    """Save sandboxes and stop their VMs."""

    def one(prefix: str) -> None:
        client.call("POST", f"{(path := client.sandbox_path(prefix))}/pause", {"memory": not disk_only})
        wait_until_stored(client, path, stored_within)

    client = Client()
    for_each(sandbox_ids, one, as_json=as_json)


@click.command()
@ids_argument
@_timeout_option
@_from_disk_option
@json_option
def resume(sandbox_ids: tuple[str, ...], timeout: int, from_disk: bool, as_json: bool) -> None:
    """Let paused sandboxes run again."""
    _post_to_each(sandbox_ids, "resume", {"timeout": timeout, "memory": not from_disk}, as_json=as_json)


@click.command()
@id_argument
@click.option("-n", "--count", type=int, default=1, show_default=True, help="How many copies.")
@_timeout_option
@json_option
def fork(sandbox_id: str, count: int, timeout: int, as_json: bool) -> None:
    """Start copies of a sandbox as it is now, and print their ids."""
    client = Client()
    outcomes = client.call("POST", client.sandbox_path(sandbox_id, "fork"), {"count": count, "timeout": timeout})
    ids = [outcome["sandbox"]["sandboxID"] for outcome in outcomes if "sandbox" in outcome]
    print_result(outcomes, "\n".join(ids), as_json=as_json)
    if errors := [outcome["error"]["message"] for outcome in outcomes if "error" in outcome]:
        raise AgentenvError(f"{len(errors)} of {count} forks failed: {errors[0]}")


@click.command()
@id_argument
@click.argument("snapshot")
@_from_disk_option
@json_option
def rollback(sandbox_id: str, snapshot: str, from_disk: bool, as_json: bool) -> None:
    """Put a sandbox back to a snapshot, under the same id. What it has done since is lost."""
    _post_to_each([sandbox_id], "rollback", {"snapshotID": snapshot, "memory": not from_disk}, as_json=as_json)
