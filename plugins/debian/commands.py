"""`agentenv setup-docker` and `agentenv setup-code-interpreter`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import click

from agentenv_host.plugin.client import AgentClient, path_of
from agentenv_host.plugin.commands import json_option, print_result, say
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.job_client import follow, when_there_is_room

_Archive = Callable[[Path, Callable[[str], None]], AbstractContextManager[Path]]

_cpu_count = click.option("--cpu-count", type=int)
_memory_mib = click.option("--memory-mib", type=int, default=2048, show_default=True)


@click.command("setup-docker")
@_cpu_count
@_memory_mib
@json_option
def setup_docker(cpu_count: int | None, memory_mib: int, as_json: bool) -> None:
    """Make the template `docker`, in whose sandboxes dockerd is running.

    It is installed from Debian's packages on this machine, which takes root, and sent to the running agent.
    """
    from agentenv_plugins.debian.extra_images import docker_archive

    print_result(_build("docker", docker_archive, "start-docker", cpu_count, memory_mib), as_json=as_json)


@click.command("setup-code-interpreter")
@_cpu_count
@_memory_mib
@json_option
def setup_code_interpreter(cpu_count: int | None, memory_mib: int, as_json: bool) -> None:
    """Make the template `code-interpreter-v1`, for E2B's code interpreter.

    It is installed from Debian's packages and from wheels on this machine, which takes root, and sent to the running
    agent.
    """
    from agentenv_plugins.debian.extra_images import code_interpreter_archive as archive

    job = _build("code-interpreter-v1", archive, "start-code-interpreter", cpu_count, memory_mib)
    print_result(job, as_json=as_json)


def _build(name: str, archive_in: _Archive, start_command: str, cpu_count: int | None, memory_mib: int) -> Any:
    """A public template. `start_command` is its ready command too, so a second one must wait for the first."""
    from agentenv_host.plugin.config_file import load_agent_settings

    client, settings = AgentClient(), load_agent_settings()
    order = {"name": name, "cpuCount": cpu_count, "memoryMB": memory_mib}
    job = when_there_is_room(lambda: client.call("POST", "/v3/templates", order), say)  # first, since it may refuse
    cache = settings.cache or settings.home / "cache"
    imported = f"{name}:imported"  # an import cannot choose a size, so the template is built from this
    with host_failure(f"build the image in {cache}"), archive_in(cache, say) as archive:

        def send() -> object:
            with archive.open("rb") as file:
                return client.send("POST", f"/templates/imports?{urlencode({'name': imported})}", file)

        follow(client, when_there_is_room(send, say), say)
    try:
        recipe = {"stages": [{"base": imported}], "startCommand": start_command, "readyCommand": start_command}
        start = path_of("v2", "templates", name, "builds", job["buildID"])
        when_there_is_room(lambda: client.call("POST", start, {"recipe": recipe}), say)
        follow(client, job, say)
    finally:
        client.call("DELETE", path_of("templates", imported))
    client.call("PATCH", path_of("v2", "templates", name), {"public": True})
    return job
