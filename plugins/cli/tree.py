"""`agentenv tree`: which sandbox or snapshot came from which."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import click

from agentenv_host.plugin.commands import json_option, print_json
from agentenv_host.plugin.text import printable
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.sandbox_commands import state_of


@dataclass(frozen=True)
class Node:
    kind: str
    """A sandbox, a snapshot or a template. Each has ids of its own."""
    id: str


@dataclass(frozen=True)
class Descent:
    node: Node
    parent: Node | None
    state: str | None = None


def descents(sandboxes: Sequence[Any], snapshots: Sequence[Any]) -> list[Descent]:
    """Oldest first. A parent that is not on record is a root, so a name that was given again makes no loop."""
    known: set[Node] = set()
    found = []
    dated = [(item["startedAt"], item) for item in sandboxes] + [(item["createdAt"], item) for item in snapshots]
    for _, item in sorted(dated, key=lambda pair: datetime.fromisoformat(pair[0])):
        if "snapshotID" in item:
            name = item["snapshotID"].removesuffix(":default")
            descent = Descent(Node("snapshot", name), parent := Node("sandbox", item["sandboxID"]))
        else:
            parent = Node("sandbox", item["parentID"]) if item["parentID"] else Node("snapshot", item["templateID"])
            if parent.kind == "snapshot" and parent not in known:
                parent = Node("template", parent.id)
            descent = Descent(Node("sandbox", item["sandboxID"]), parent, state_of(item))
        if parent not in known:
            found.append(Descent(parent, None, "ended" if parent.kind == "sandbox" else None))
        found.append(descent)
        known |= {parent, descent.node}
    return found


def drawn(found: Sequence[Descent]) -> Iterator[str]:
    """Without recursion, since a lineage can be thousands deep."""
    children = defaultdict[Node | None, list[Descent]](list)
    for descent in found:
        children[descent.parent].append(descent)
    pending = [(root, "", "") for root in reversed(children.pop(None, []))]
    while pending:
        descent, branch, trunk = pending.pop()
        yield f"{branch}{descent.node.id}  ({descent.state or descent.node.kind})"
        for number, child in enumerate(reversed(children.pop(descent.node, []))):
            pending.append((child, trunk + ("├─ " if number else "└─ "), trunk + ("│  " if number else "   ")))


@click.command()
@json_option
def tree(as_json: bool) -> None:
    """Show the forks and snapshots that each sandbox has led to."""
    client = Client()
    found = descents(client.list_all("/v2/sandboxes"), client.list_all("/snapshots"))
    if as_json:
        print_json(
            [asdict(each.node) | {"state": each.state, "parent": each.parent and asdict(each.parent)} for each in found]
        )
    else:
        for line in drawn(found):
            click.echo(printable(line))
