"""Progress of a long command: a line a step, with a spinner on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from agentenv_host.plugin.provider import Report


@contextmanager
def steps() -> Iterator[Report]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: console.out(step, highlight=False)
        return

    columns = (SpinnerColumn(finished_text="✓"), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=console) as progress:

        def finish_step() -> None:
            for task in progress.task_ids[-1:]:
                progress.update(task, completed=1)

        def report(step: str) -> None:
            finish_step()
            progress.add_task(step, total=1)

        yield report
        finish_step()
