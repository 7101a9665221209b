import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import click

from agentenv_host.cli.output import print_table
from benchmarks import create, density, snapshot
from tests.hosts import STACKS, open_host

BENCHMARKS = {"create": create.measure, "snapshot": snapshot.measure, "density": density.measure}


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


@click.command()
@click.argument("name", required=False, type=click.Choice(list(BENCHMARKS)))
@click.option("--stack", type=click.Choice(STACKS), default="portable", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(name, stack, as_json):
    """Run one benchmark, or all. Figures are medians; keep the machine quiet meanwhile."""
    rows = []
    with (
        stdout_to_stderr(),
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        open_host(stack, Path(folder), small_disk=False) as host,
    ):
        if host.emulated_twice and not name:
            click.echo("The lab is too small for the density benchmark, which is left out.")
        for chosen in [name] if name else [each for each in BENCHMARKS if each != "density" or not host.emulated_twice]:
            rows += [row.as_json() for row in BENCHMARKS[chosen](host)]
            host.clear()
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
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


main(prog_name="scripts/bench")
