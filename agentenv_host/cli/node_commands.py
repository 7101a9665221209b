"""Commands that act on the host of a running agent."""

import click

from agentenv_host.cli.client import Client
from agentenv_host.cli.sizes import short_size
from agentenv_host.plugin.commands import json_option, print_json, print_result, print_table

_USES = {
    "templates": "Built and imported templates",
    "cache": "Pulled images, build steps and templates' memory",
    "snapshots": "What snapshots add to those",
    "sandboxes": "What the captures of sandboxes add",
    "other": "Running guests' writes, fetched chunks, uploads, and what setup made",
    "free": "On the home's filesystem",
}


@click.command()
@click.option("--undo", is_flag=True, help="Admit again. Paused sandboxes stay paused.")
@json_option
def drain(undo: bool, as_json: bool) -> None:
    """Stop admitting, and pause every sandbox. It lasts until it is undone or the host restarts."""
    node = Client().call("POST", "/nodes/self", {"status": "ready" if undo else "draining"})
    text = f"The host is {'ready' if undo else 'drained'}. Paused sandboxes: {node['sandboxPausedCount']}."
    print_result(node, text, as_json=as_json)


@click.command()
@json_option
def df(as_json: bool) -> None:
    """Show what the host's disk is used for."""
    sizes = Client().call("GET", "/nodes/self/storage")
    if as_json:
        print_json(sizes)
    else:
        print_table(["USE", "SIZE", ""], ([use, short_size(sizes[f"{use}Bytes"]), what] for use, what in _USES.items()))


@click.command()
@click.option("--all", "everything", is_flag=True, help="Also all that can be pulled or made again, unless in use.")
@json_option
def gc(everything: bool, as_json: bool) -> None:
    """Delete cached build steps and idle uploads. No template, snapshot or sandbox is lost."""
    reply = Client().call("POST", "/nodes/self/gc", {"all": everything})
    print_result(reply, f"Freed {short_size(reply['freedBytes'])}.", as_json=as_json)


COMMANDS = (drain, df, gc)
