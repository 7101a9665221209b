"""What the agent counts and times, for Prometheus."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_BUCKETS_S = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600
_OPERATIONS = Histogram(
    "agentenv_operation_seconds",
    "The time of whole operations.",
    ["operation", "outcome"],
    buckets=_BUCKETS_S,
    registry=REGISTRY,
)
_PHASES = Histogram(
    "agentenv_phase_seconds",
    "The time of each phase of each operation.",
    ["operation", "phase"],
    buckets=_BUCKETS_S,
    registry=REGISTRY,
)
ENDINGS = Counter("agentenv_endings", "Sandboxes that have ended.", ["reason"], registry=REGISTRY)
PLUGIN_FAILURES = Counter(
    "agentenv_plugin_failures", "Calls of hooks that raised, hung or were dropped.", ["plugin"], registry=REGISTRY
)

current_operation = ContextVar[str | None]("current_operation", default=None)


@contextmanager
def operation(name: str) -> Iterator[None]:
    """The phases within it are put down to it, unless they are within another."""
    token, started, outcome = current_operation.set(name), time.perf_counter(), "error"
    try:
        yield
        outcome = "ok"
    finally:
        _OPERATIONS.labels(name, outcome).observe(time.perf_counter() - started)
        current_operation.reset(token)


@contextmanager
def phase(name: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        _PHASES.labels(current_operation.get() or "other", name).observe(time.perf_counter() - started)
