"""`agentenv diff`."""

import base64
import os
from urllib.parse import urlencode

import click

from agentenv_host.plugin.client import AgentClient, path_of
from agentenv_host.plugin.commands import json_option, print_json
from agentenv_host.plugin.text import printable


@click.command()
@click.argument("target", metavar="ID")
@click.argument("path", default="/")
@click.option("--since", metavar="SNAPSHOT", help="Compare with this, and not with what it started from.")
@click.option("--snapshot", "is_snapshot", is_flag=True, help="ID names a snapshot, and not a sandbox.")
@json_option
def diff(target: str, path: str, since: str | None, is_snapshot: bool, as_json: bool) -> None:
    """List the files that a sandbox has added (A), modified (M) or deleted (D), at and under PATH.

    The host reads its root disk, so nothing in the sandbox can hide a change. A paused one stays paused.
    """
    client = AgentClient()
    route = path_of("snapshots", target, "changes") if is_snapshot else client.sandbox_path(target, "changes")
    query = {"pathBase64": base64.b64encode(os.fsencode(path)).decode()} | ({"since": since} if since else {})
    changes = client.call("GET", f"{route}?{urlencode(query)}")
    if as_json:
        print_json(changes)
        return
    for change in changes:
        exact = base64.b64decode(change["pathBase64"]) if "pathBase64" in change else change["path"].encode()
        click.echo(f"{change['kind'][0].upper()} {printable(exact.decode(errors='backslashreplace'))}")
