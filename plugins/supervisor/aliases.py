"""Records which unit each alias stands for, and labels a running unit's output anew.

systemd can neither rename a running unit nor, without a reload, give it a second name. So an alias is a unit of its
own, which has the other's process as its main one.
"""

import os
import struct
from pathlib import Path

from agentenv_host.plugin.runtime import RUNTIME_ROOT

_FOLDER = RUNTIME_ROOT / "aliases"
_LOG_SETTINGS = Path("/run/systemd/units")


class Aliases:
    """They outlast the agent. Like the units' names, they are the machine's and not one home's."""

    def __init__(self) -> None:
        self._units: dict[str, str] = {}
        self._aliases: dict[str, str] = {}

    def load(self) -> None:
        for link in _FOLDER.glob("*"):
            if link.is_symlink():
                self._remember(os.readlink(link), link.name)

    def names_of(self, name: str) -> tuple[str, str | None]:
        """The unit that runs the process, and its alias, given either."""
        unit = self._units.get(name, name)
        return unit, self._aliases.get(unit)

    def add(self, unit: str, alias: str, pid: int) -> Path:
        """Returns a file with the pid."""
        _FOLDER.mkdir(exist_ok=True)
        (_FOLDER / alias).symlink_to(unit)
        self._remember(unit, alias)
        _pid_file(alias).write_text(f"{pid}\n")
        return _pid_file(alias)

    def remove(self, alias: str) -> None:
        _pid_file(alias).unlink(missing_ok=True)
        (_FOLDER / alias).unlink(missing_ok=True)
        self._aliases.pop(self._units.pop(alias, ""), None)

    def _remember(self, unit: str, alias: str) -> None:
        self._units[alias], self._aliases[unit] = unit, alias


def relabel(unit: str, field: bytes) -> None:
    """LogExtraFields cannot be changed over D-Bus. This is the file in which systemd passes them to journald."""
    draft = _LOG_SETTINGS / f".{unit}.draft"
    draft.write_bytes(struct.pack("<Q", len(field)) + field)
    draft.replace(_LOG_SETTINGS / f"log-extra-fields:{unit}.service")


def _pid_file(alias: str) -> Path:
    return _FOLDER / f"{alias}.pid"
