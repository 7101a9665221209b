"""Commands that act on the sandboxes of a running agent. An ID may be cut to any prefix that is unique."""

import sys
from collections.abc import Callable, Sequence

import click

from agentenv_host.cli.client import Client
from agentenv_host.cli.output import json_option, print_fields, print_json, print_table, printable, short_time
from agentenv_host.plugin.errors import AgentenvError


def _complete_id(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    try:
        return [item["sandboxID"] for item in Client().list_all("/v2/sandboxes") if item["sandboxID"].startswith(start)]
    except AgentenvError:
        return []  # an error would land in the middle of the line being typed


id_argument = click.argument("sandbox_id", metavar="ID", shell_complete=_complete_id)
_ids_argument = click.argument("sandbox_ids", metavar="ID...", nargs=-1, required=True, shell_complete=_complete_id)
_timeout_option = click.option(
    "--timeout", type=int, default=300, show_default=True, metavar="SECONDS", help="How long it may then run."
)
_from_disk_option = click.option(
    "--from-disk", is_flag=True, help="Boot from the snapshot's disk, as after a power cut, and leave its memory."
)


def for_each(targets: Sequence[str], action: Callable[[str], object]) -> None:
    """One failure does not keep the rest from being tried."""
    failures = 0
    for target in targets:
        try:
            action(target)
        except AgentenvError as error:
            click.echo(f"Error: {printable(error)}", err=True)
            failures += 1
    if failures:
        sys.exit(1)


@click.command()
@click.argument("template", default="base")
@_timeout_option
@_from_disk_option
def create(template: str, timeout: int, from_disk: bool) -> None:
    """Start a sandbox from a template or snapshot, and print its id."""
    body = {"templateID": template, "timeout": timeout, "memory": not from_disk}
    click.echo(Client().call("POST", "/v2/sandboxes", body)["sandboxID"])


@click.command()
@json_option
def ls(as_json: bool) -> None:
    """List the sandboxes, newest first."""
    sandboxes = Client().list_all("/v2/sandboxes")
    if as_json:
        print_json(sandboxes)
        return
    print_table(
        ["ID", "STATE", "TEMPLATE", "VCPU", "MIB", "STARTED", "ENDS"],
        (
            [
                item["sandboxID"],
                "hibernated" if item["hibernated"] else item["state"],
                *(item[key] for key in ("templateID", "cpuCount", "memoryMB")),
                short_time(item["startedAt"]),
                short_time(ends) if (ends := item["endAt" if item["state"] == "running" else "expiresAt"]) else "-",
            ]
            for item in sandboxes
        ),
    )


@click.command()
@id_argument
@json_option
def inspect(sandbox_id: str, as_json: bool) -> None:
    """Describe a sandbox. Its tokens are shown only with --json."""
    client = Client()
    sandbox = client.call("GET", client.sandbox_path(sandbox_id))
    if as_json:
        print_json(sandbox)
    else:
        print_fields({name: value for name, value in sandbox.items() if not name.endswith("AccessToken")})


@click.command()
@_ids_argument
def kill(sandbox_ids: tuple[str, ...]) -> None:
    """End sandboxes, running or paused, and delete their state."""
    client = Client()
    for_each(sandbox_ids, lambda prefix: client.call("DELETE", client.sandbox_path(prefix)))


@click.command()
@_ids_argument
@click.option("--disk-only", is_flag=True, help="Drop the memory. The sandbox reboots when it is resumed.")
def pause(sandbox_ids: tuple[str, ...], disk_only: bool) -> None:
    """Save sandboxes and stop their VMs."""
    client, body = Client(), {"memory": not disk_only}
    for_each(sandbox_ids, lambda prefix: client.call("POST", client.sandbox_path(prefix, "pause"), body))


@click.command()
@_ids_argument
@_timeout_option
@_from_disk_option
def resume(sandbox_ids: tuple[str, ...], timeout: int, from_disk: bool) -> None:
    """Let paused sandboxes run again."""
    client, body = Client(), {"timeout": timeout, "memory": not from_disk}
    for_each(sandbox_ids, lambda prefix: client.call("POST", client.sandbox_path(prefix, "resume"), body))


@click.command()
@id_argument
@click.option("-n", "--count", type=int, default=1, show_default=True, help="How many copies.")
@_timeout_option
def fork(sandbox_id: str, count: int, timeout: int) -> None:
    """Start copies of a sandbox as it is now, and print their ids."""
    client = Client()
    outcomes = client.call("POST", client.sandbox_path(sandbox_id, "fork"), {"count": count, "timeout": timeout})
    for outcome in outcomes:
        if "sandbox" in outcome:
            click.echo(outcome["sandbox"]["sandboxID"])
    if errors := [outcome["error"]["message"] for outcome in outcomes if "error" in outcome]:
        raise AgentenvError(f"{len(errors)} of {count} forks failed: {errors[0]}")


@click.command()
@id_argument
@click.argument("snapshot")
@_from_disk_option
def rollback(sandbox_id: str, snapshot: str, from_disk: bool) -> None:
    """Put a sandbox back to a snapshot, under the same id. What it has done since is lost."""
    client = Client()
    client.call("POST", client.sandbox_path(sandbox_id, "rollback"), {"snapshotID": snapshot, "memory": not from_disk})


COMMANDS = (create, ls, inspect, kill, pause, resume, fork, rollback)
