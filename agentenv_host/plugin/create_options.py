"""The options of the commands that start a sandbox."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from agentenv_host.plugin.commands import pairs_option


def _mounts(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[dict[str, object]]:
    mounts = []
    for text in given:
        name, _, path = text.removesuffix(":ro").partition(":")
        if not (name and path):
            raise click.BadParameter(f"write NAME:PATH or NAME:PATH:ro, not {text!r}")
        mounts.append({"name": name, "path": path, "readOnly": text.endswith(":ro")})
    return mounts


_OPTIONS = (
    pairs_option("-m", "--metadata", help="A label to find it by. It may be repeated."),
    pairs_option("-e", "--env", help="A variable for all of its commands. It may be repeated."),
    click.option("--cpu-count", type=int, help="Instead of the template's."),
    click.option("--memory-mib", type=int, help="Instead of the template's."),
    click.option("--disk-mib", type=click.IntRange(1), help="Grow its root disk to this."),
    click.option("--no-internet", is_flag=True, help="Let it connect to nothing."),
    click.option(
        "--volume",
        metavar="NAME:PATH[:ro]",
        multiple=True,
        callback=_mounts,
        help="Mount a volume. It may be repeated.",
    ),
)


def create_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def create_body(template: str, timeout_s: int, options: Mapping[str, Any]) -> dict[str, object]:
    return {
        "templateID": template,
        "timeout": timeout_s,
        "metadata": options["metadata"],
        "envVars": options["env"],
        "cpuCount": options["cpu_count"],
        "memoryMB": options["memory_mib"],
        "diskSizeMB": options["disk_mib"],
        "allowInternetAccess": False if options["no_internet"] else None,
        "volumeMounts": options["volume"],
    }
