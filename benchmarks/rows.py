"""A benchmark's results."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    baseline: float
    target: float | None = None
    """The highest ratio that meets it. None for a row that only informs."""
    unit: str = "ms"
    higher_is_better: bool = False
    """The target is then the lowest ratio."""

    def as_json(self):
        ratio = self.ours / self.baseline
        met = None if self.target is None else ratio >= self.target if self.higher_is_better else ratio <= self.target
        figures = {"ours": round(self.ours, 1), "baseline": round(self.baseline, 1), "unit": self.unit}
        return {"name": self.name, **figures, "ratio": round(ratio, 3), "target": self.target, "met": met}


def timed(work):
    """Milliseconds, and the result."""
    started = time.perf_counter()
    result = work()
    return (time.perf_counter() - started) * 1000, result
