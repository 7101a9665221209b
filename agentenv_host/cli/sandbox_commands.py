"""Commands that act on the sandboxes of a running agent. An ID may be cut to any prefix that is unique."""

import base64
import sys
from collections.abc import Callable, Sequence

import click

from agentenv_host.cli.client import Client
from agentenv_host.cli.output import json_option, print_json, print_table, printable, short_time
from agentenv_host.plugin.errors import AgentenvError, GuestError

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


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("-u", "--user", help="Instead of the template's user.")
@click.option("-w", "--workdir", help="Instead of the user's home.")
@click.argument("sandbox_id", metavar="ID")
@click.argument("command", nargs=-1, required=True)
def exec_(user: str | None, workdir: str | None, sandbox_id: str, command: tuple[str, ...]) -> None:
    """Run a command in a sandbox, with no shell, and exit with its status."""
    program, *arguments = command[1:] if command[0] == "--" and len(command) > 1 else command
    client = Client()
    sandbox = client.call("GET", client.sandbox_path(sandbox_id))
    request = {"process": {"cmd": program, "args": arguments, "cwd": workdir}, "stdin": False}
    headers = {"Authorization": f"Basic {base64.b64encode(f'{user}:'.encode()).decode()}"} if user else {}
    for message in client.stream(sandbox, "/process.Process/Start", request, headers):
        event = message.get("event", {})
        for name, stream in (("stdout", sys.stdout.buffer), ("stderr", sys.stderr.buffer)):
            stream.write(base64.b64decode(event.get("data", {}).get(name, "")))
            stream.flush()
        if "end" in event:
            sys.exit(event["end"].get("exitCode", 0) & 0xFF)
    raise GuestError("the sandbox did not say how the command ended")


@click.command()
@click.argument("sandbox_ids", metavar="ID...", nargs=-1, required=True)
def kill(sandbox_ids: tuple[str, ...]) -> None:
    """End sandboxes, running or paused, and delete their state."""
    client = Client()
    for_each(sandbox_ids, lambda prefix: client.call("DELETE", client.sandbox_path(prefix)))


@click.command()
@click.argument("sandbox_ids", metavar="ID...", nargs=-1, required=True)
@click.option("--disk-only", is_flag=True, help="Drop the memory. The sandbox reboots when it is resumed.")
def pause(sandbox_ids: tuple[str, ...], disk_only: bool) -> None:
    """Save sandboxes and stop their VMs."""
    client, body = Client(), {"memory": not disk_only}
    for_each(sandbox_ids, lambda prefix: client.call("POST", client.sandbox_path(prefix, "pause"), body))


@click.command()
@click.argument("sandbox_ids", metavar="ID...", nargs=-1, required=True)
@_timeout_option
@_from_disk_option
def resume(sandbox_ids: tuple[str, ...], timeout: int, from_disk: bool) -> None:
    """Let paused sandboxes run again."""
    client, body = Client(), {"timeout": timeout, "memory": not from_disk}
    for_each(sandbox_ids, lambda prefix: client.call("POST", client.sandbox_path(prefix, "resume"), body))


@click.command()
@click.argument("sandbox_id", metavar="ID")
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
@click.argument("sandbox_id", metavar="ID")
@click.argument("snapshot")
@_from_disk_option
def rollback(sandbox_id: str, snapshot: str, from_disk: bool) -> None:
    """Put a sandbox back to a snapshot, under the same id. What it has done since is lost."""
    client = Client()
    client.call("POST", client.sandbox_path(sandbox_id, "rollback"), {"snapshotID": snapshot, "memory": not from_disk})


COMMANDS = (create, ls, exec_, kill, pause, resume, fork, rollback)
