"""`agentenv bench`."""

import shlex
import signal

import click

from agentenv_host.plugin.commands import json_option, print_json
from agentenv_plugins.cli.client import Client

MAX_CONCURRENCY = 512
"""Each takes a thread and a socket here."""


def _split(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not words:
        raise click.BadParameter("it is empty")
    return words


@click.command()
@click.option("-t", "--template", default="base", show_default=True, help="A template, snapshot or image.")
@click.option("-n", "--count", type=click.IntRange(1), default=30, show_default=True, help="How many sandboxes.")
@click.option(
    "-c",
    "--concurrency",
    type=click.IntRange(1, MAX_CONCURRENCY),
    default=1,
    show_default=True,
    help="How many of them take each step at once.",
)
@click.option("--command", default="true", show_default=True, callback=_split, help="What exec runs, with no shell.")
@json_option
def bench(template: str, count: int, concurrency: int, command: list[str], as_json: bool) -> None:
    """Time create, exec, pause, resume, snapshot, fork, rollback and kill on a running agent, phase by phase.

    All that it makes is deleted, also after an error or an interrupt.
    """
    from agentenv_plugins.cli import measurement
    from agentenv_plugins.cli.trial import Trial

    if concurrency > count:
        raise click.BadParameter(f"{concurrency} is more than --count, {count}", param_hint="--concurrency")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client, asked = Client(), {"template": template, "count": count, "concurrency": concurrency}
    report = asked | measurement.measure(lambda: Trial(client, template, command), count, concurrency)
    (print_json if as_json else measurement.show)(report)
