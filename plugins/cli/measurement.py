"""Runs the trials of `agentenv bench`, and sums them up."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import click

from agentenv_host.plugin import server_timing
from agentenv_host.plugin.commands import print_table, say
from agentenv_host.plugin.text import printable
from agentenv_plugins.cli.trial import Sample, Trial

PERCENTILES = 50, 95, 99


def measure(new_trial: Callable[[], Trial], count: int, concurrency: int) -> dict[str, Any]:
    """A first trial is not counted: it may pull the template, and it fills the page cache."""
    say("Warming up")
    with _cleaned_up([first := new_trial()]):
        _run([first])
        snapshot = first.describe_snapshot()
    samples = defaultdict[str, list[Sample]](list)
    for done in range(0, count, concurrency):
        say(f"Measured {done} of {count}")
        with _cleaned_up(trials := [new_trial() for _ in range(min(concurrency, count - done))]):
            for operation, more in _run(trials).items():
                samples[operation] += more
    return {
        "vmm": snapshot["vmm"],
        "emulated": snapshot["vmm"]["cpu"].endswith(", emulated"),
        "cpu_count": snapshot["cpuCount"],
        "memory_mib": snapshot["memoryMB"],
        "operations": {operation: summary(each) for operation, each in samples.items()},
    }


def _run(trials: Sequence[Trial]) -> dict[str, list[Sample]]:
    """All take each step at once. An interrupt waits for the requests under way, to learn what those have made."""
    steps = [trial.steps() for trial in trials]
    with ThreadPoolExecutor(len(trials)) as threads:
        return {name: list(threads.map(lambda step: step(), [each[name] for each in steps])) for name in steps[0]}


@contextmanager
def _cleaned_up(trials: Sequence[Trial]) -> Iterator[None]:
    try:
        yield
    finally:
        with ThreadPoolExecutor(len(trials)) as threads:  # which an interrupt does not stop
            for trial in trials:
                threads.submit(trial.clean_up)
        if left := [path for trial in trials for path in trial.leftovers]:
            say(f"Warning: could not delete {', '.join(left)}")


def summary(samples: Sequence[Sample]) -> dict[str, Any]:
    """A sample that lacks a phase took no time over it."""
    names = dict.fromkeys(name for sample in samples for name in sample.phases_ms)
    phases = {name: _percentiles([sample.phases_ms.get(name, 0) for sample in samples]) for name in names}
    return _percentiles([sample.elapsed_ms for sample in samples]) | {"samples": len(samples), "phases": phases}


def _percentiles(values: Sequence[float]) -> dict[str, Any]:
    """By nearest rank, so each is a time that was really seen."""
    ordered = sorted(values)
    return {f"p{rank}_ms": round(ordered[math.ceil(len(ordered) * rank / 100) - 1], 3) for rank in PERCENTILES}


def show(report: Mapping[str, Any]) -> None:
    def row(label: str, figures: Mapping[str, Any]) -> list[str]:
        return [label, *(f"{figures[f'p{rank}_ms']:8.1f}" for rank in PERCENTILES)]

    rows = []
    for operation, figures in report["operations"].items():
        rows.append(row(operation, figures))
        for name, phase in figures["phases"].items():
            rows.append(row("  (all in the agent)" if name == server_timing.TOTAL else f"  {name}", phase))
    heading = (
        "{count} sandboxes of {template} with {cpu_count} vCPU and {memory_mib} MiB, {concurrency} at a time, "
        "by {vmm[name]} {vmm[version]} on {vmm[cpu]}"
    )
    click.echo(printable(heading.format_map(report)))
    print_table(["OPERATION", *(f"P{rank} MS".rjust(8) for rank in PERCENTILES)], rows)
    if report["emulated"]:
        click.secho("This agent emulates its guests, so these times say little about a host with KVM.", fg="yellow")
