"""Runs the benchmarks. Each is a module whose `measure` takes a test host, or else a folder, and gives rows."""

import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import click

from agentenv_host.plugin.commands import print_table
from agentenv_host.state.config import PoolSettings
from tests.hosts import STACKS, can_run_production, open_host

ON_A_HOST = (
    *("create", "burst", "resume", "snapshot", "fork", "images", "pull", "lazy", "compose", "changes"),
    *("envd", "block", "proxy", "gateway", "scale", "catalog", "density", "image_density", "first_touch", "systemd"),
    *("sharing", "code_interpreter"),
)
WITHOUT_A_HOST = ("control", "downloads", "mirror", "cluster", "nodes")
TOO_LARGE_FOR_THE_LAB = ("proxy", "scale", "density", "compose")
LAB_POOL = {"slots": 4, "vmms": 3, "loaded": 2}


@contextlib.contextmanager
def stdout_to_stderr():
    """Setting a host up runs programs that print."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)


def measure(name, where):
    click.echo(f"Measuring {name}")
    return importlib.import_module(f"benchmarks.{name}").measure(where)


def on_a_host(names, stack, folder):
    with open_host(stack, folder, small_disk=False) as host:
        host.resize_pool(LAB_POOL if host.emulated_twice else PoolSettings().model_dump())
        for name in names:
            yield from measure(name, host)
            host.clear()


def print_rows(rows):
    verdicts = {None: "", True: "met", False: "MISSED"}
    print_table(
        ["BENCHMARK", "OURS", "BASELINE", "ADDED", "UNIT", "RATIO", "TARGET", ""],
        (
            [
                *(row["name"], row["ours"], row["baseline"], f"{row['ours'] - row['baseline']:+.1f}", row["unit"]),
                *(row["ratio"], row["target"] or "-", verdicts[row["met"]]),
            ]
            for row in rows
        ),
    )


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(ON_A_HOST + WITHOUT_A_HOST))
@click.option("--stack", type=click.Choice(STACKS), default="portable", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(names, stack, as_json):
    """Run some benchmarks, or all. Figures are medians; keep the machine quiet meanwhile."""
    names = names or [name for name in ON_A_HOST + WITHOUT_A_HOST if name != "systemd" or stack == "production"]
    left_out = TOO_LARGE_FOR_THE_LAB if stack == "production" and not can_run_production() else ()
    found = []
    with stdout_to_stderr(), tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for name in (name for name in names if name in left_out):
            click.echo(f"The lab is too small for the {name} benchmark, which is left out.")
        if hosted := [name for name in names if name in ON_A_HOST and name not in left_out]:
            found += on_a_host(hosted, stack, Path(folder))
        for name in (name for name in names if name in WITHOUT_A_HOST):
            found += measure(name, Path(folder))
    rows = [row.as_json() for row in found]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    else:
        print_rows(rows)


main(prog_name="scripts/bench")
