"""What the core lends to plugins."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar, cast

from pydantic import BaseModel, ConfigDict

from agentenv_host.plugin.supervisor import Supervisor


class Settings(BaseModel):
    """One table of the configuration file. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    table: ClassVar[str]
    live: ClassVar[bool] = False
    """Whether a reload applies the table. Its owner must then call `Host.settings` at each use."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """The keys of a live table that still need a restart."""


SettingsT = TypeVar("SettingsT", bound=Settings)


@dataclass(frozen=True)
class Host:
    home: Path
    """Lasting state."""
    runtime: Path
    """A tmpfs of this home's own, which only root can enter. It outlasts the agent but not a reboot."""
    tag: str
    """Eight hex digits that stand for the home in names that the whole machine shares."""
    timeout_scale: float
    """Multiply every timeout by this."""
    supervisor: Supervisor
    tables: Mapping[str, Settings]

    def settings(self, model: type[SettingsT]) -> SettingsT:
        return cast(SettingsT, self.tables[model.table])
