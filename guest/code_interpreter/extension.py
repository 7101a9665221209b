"""The IPython extension in each Python kernel: the sandbox's variables, fresh seeds, and results as data."""

import functools
import os
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import orjson
import PIL.Image
from IPython.core.formatters import BaseFormatter
from IPython.core.getipython import get_ipython
from IPython.display import display

from .outputs import CHART, TABLE


def load_ipython_extension(shell: Any) -> None:
    _CellHooks(shell)
    formatters = shell.display_formatter.formatters
    formatters[TABLE] = _DataFormatter(TABLE, "pandas", "DataFrame", _table)
    formatters[CHART] = _DataFormatter(CHART, "matplotlib.figure", "Figure", _chart)
    for container in (dict, list):
        formatters["application/json"].for_type(container, _as_json)
    _display_saved_images()


def warm_up() -> None:
    """Loads and runs what a table and a plot need, so that the template's capture has it."""
    import matplotlib.pyplot as plt
    import pandas as pd

    table = pd.DataFrame({"x": [1, 2], "y": [1.5, 3.0]})
    axes = table.plot(x="x", y="y", title="Warm")
    for each in (table, axes.figure, [1]):
        get_ipython().display_formatter.format(each)
    plt.close("all")


class _CellHooks:
    """IPython calls these for each cell that is not silent."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._replaced: dict[str, str | None] = {}
        self._is_first = True
        shell.events.register("pre_run_cell", self.before)
        shell.events.register("post_run_cell", self.after)

    def before(self, _: object) -> None:
        if self._is_first:  # every sandbox of the template would otherwise draw the same numbers
            self._is_first = False
            random.seed()
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()
        metadata = self._shell.kernel.get_parent()["metadata"]
        os.environ.update(metadata.pop("environment", {}))
        for name, value in metadata.pop("overrides", {}).items():
            self._replaced[name], os.environ[name] = os.environ.get(name), value

    def after(self, _: object) -> None:
        while self._replaced:
            name, value = self._replaced.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _DataFormatter(BaseFormatter):
    """For one class, without importing it. IPython's own way is undone when matplotlib's formats are chosen."""

    def __init__(self, kind: str, module: str, name: str, convert: Callable[[Any], object]) -> None:
        super().__init__(format_type=kind)
        self._module, self._name, self._convert = module, name, convert

    def __call__(self, value: object) -> object:
        wanted = getattr(sys.modules.get(self._module), self._name, ())
        return self._convert(value) if self.enabled and isinstance(value, wanted) else None


def _table(frame: Any) -> Any:
    import pandas as pd

    def plain(value: Any) -> object:
        if value is pd.NA or value is pd.NaT:
            return None
        return value.isoformat() if hasattr(value, "isoformat") else str(value)

    return _as_json({str(name): column.tolist() for name, column in frame.items()}, plain)


def _chart(figure: Any) -> Any:
    from e2b_charts import chart_figure_to_dict

    try:
        with warnings.catch_warnings(action="ignore"):  # they would be taken for the cell's own
            return _as_json(chart_figure_to_dict(figure), str) or None
    except Exception:  # it knows only some kinds of figure, and the picture is still sent
        get_ipython().kernel.log.warning("cannot read a figure's data", exc_info=True)
        return None


def _as_json(value: object, default: Any = None) -> Any:
    """None, which leaves this format out, if JSON cannot hold it."""
    try:
        return orjson.loads(orjson.dumps(value, default, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS))
    except orjson.JSONEncodeError:
        return None


def _display_saved_images() -> None:
    """In E2B, an image that is saved under a name is also a result."""
    save = PIL.Image.Image.save

    @functools.wraps(save)
    def save_and_display(image: Any, fp: Any, *args: Any, **options: Any) -> None:
        save(image, fp, *args, **options)
        if isinstance(fp, str):
            display(image)

    PIL.Image.Image.save = save_and_display
