"""The `agentenv-harbor` command. Progress goes to standard error."""

import asyncio
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
from harbor.environments.definition import COMPOSE_FILE_NAME
from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition
from harbor.models.trial.paths import TrialPaths

from agentenv_client.agent import Agent
from agentenv_client.batch import Outcome, prepare_all
from agentenv_client.errors import AgentenvError, RefusedError
from agentenv_client.harbor.environment import AgentenvEnvironment

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Harbor's tasks on the agent that AGENTENV_URL and AGENTENV_API_KEY name."""


@main.command()
@click.argument("folders", nargs=-1, required=True, type=_FOLDER)
@click.option("--parallel", type=click.IntRange(1), default=8, show_default=True, help="Tasks at once.")
@click.option("--force-build", is_flag=True, help="As for harbor run: build afresh, even if a task names an image.")
@click.option("--override-cpus", type=click.IntRange(1), help="As for harbor run.")
@click.option("--override-memory-mb", type=click.IntRange(128), help="As for harbor run.")
@click.option("--override-storage-mb", type=click.IntRange(0), help="As for harbor run.")
@click.option("--build-memory-mb", type=click.IntRange(128), help="The least that a build gets.")
@click.option("--compose-memory-mb", type=click.IntRange(128), help="For Docker and the services other than main.")
@click.option("--allow-private-urls", is_flag=True, help="Let ADD download from addresses that are not public.")
@click.option("-v", "--verbose", is_flag=True, help="Show the logs of the builds and pulls.")
@click.option("--json", "as_json", is_flag=True, help="Print each task's templates or error.")
def prepare(
    folders: tuple[Path, ...], parallel: int, force_build: bool, verbose: bool, as_json: bool, **options: int | None
) -> None:
    """Pull and build the templates of all tasks in or below FOLDERS. Those that the host has are skipped."""
    given = {name: value for name, value in options.items() if value is not None}
    seen = set[Path]()
    if not (tasks := [task for folder in folders for task in _tasks_in(folder, seen)]):
        raise click.ClickException("there is no task.toml in or below those folders")

    def log(task: Path, line: str) -> None:
        if verbose:
            _say(f"{task}: {line}")

    async def run() -> list[Outcome]:
        agent = Agent.from_environment()
        await agent.call("GET", "/snapshots?limit=1")  # so that a wrong address or key is one error, not one a task
        _say(f"Preparing {len(tasks)} tasks")
        work = {str(task): partial(_prepare, agent, task, given, force_build, partial(log, task)) for task in tasks}
        return await prepare_all(work, parallel, _say)

    try:
        outcomes = asyncio.run(run())
    except AgentenvError as error:
        raise click.ClickException(str(error)) from error
    failures = [outcome for outcome in outcomes if outcome.error]
    _say(f"{len(outcomes) - len(failures)} of {len(outcomes)} tasks are ready")
    if as_json:
        click.echo(json.dumps([_described(outcome) for outcome in outcomes], indent=2))
    else:
        for failure in failures:
            click.echo(_printable(f"{failure.target}: {failure.error}"))
    sys.exit(1 if failures else 0)


def _tasks_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike Harbor's own search, it keeps the tasks that are invalid, so that they are reported."""
    if (real := folder.resolve()) not in seen:
        seen.add(real)
        if (folder / "task.toml").exists():
            yield folder
        else:
            for child in sorted(folder.iterdir()):
                if child.is_dir() and not child.name.startswith("."):
                    yield from _tasks_in(child, seen)


async def _prepare(
    agent: Agent, folder: Path, options: dict[str, Any], force_build: bool, say: Callable[[str], None]
) -> list[str]:
    templates = []
    main, *verifiers = await asyncio.to_thread(_environments, folder, options)
    for environment in (main, *verifiers):
        template = await environment.template(force_build and environment is main, say)  # as in a trial
        try:
            await agent.call("POST", "/nodes/self/captures", {"templateID": template, **environment.size.fields()})
        except RefusedError as refusal:
            if refusal.status != 403:
                raise
            say("Only the administrator can capture a guest ahead, so the first trial of a new size waits for a boot")
        templates.append(template)
    return list(dict.fromkeys(templates))


def _environments(folder: Path, options: dict[str, Any]) -> list[AgentenvEnvironment]:
    """The agent's, and then those of the verifiers that have their own. Making one checks that it can run here."""
    task = Task(folder, disable_verification=True)
    definitions = [(task.paths.environment_dir, task.config.environment)]
    for step in task.config.steps or [None]:
        if verifier := resolve_verifier_environment_definition(task.config, task.paths, step):
            definitions.append((verifier.directory, verifier.config))
    return [
        AgentenvEnvironment(
            environment_dir=directory,
            environment_name=task.short_name,
            session_id="prepare",
            trial_paths=TrialPaths(folder),  # which only a start would use
            # The variables may name secrets that only a trial needs, unless they go to services that start now.
            task_env_config=config.model_copy(update={} if (directory / COMPOSE_FILE_NAME).exists() else {"env": {}}),
            network_policy=config.resolve_baseline(),
            **options,
        )
        for directory, config in definitions
    ]


def _described(outcome: Outcome) -> dict[str, object]:
    result = {"error": outcome.error} if outcome.error else {"templates": outcome.templates}
    return {"target": outcome.target, **result}


def _say(line: str) -> None:
    click.echo(_printable(line), err=True)


def _printable(text: str) -> str:
    """A build's output must not drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
