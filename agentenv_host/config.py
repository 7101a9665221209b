"""The configuration: a TOML file, if there is one, under a few environment variables."""

import difflib
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar, cast, get_args

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from agentenv_host.address import DEFAULT_LISTEN, split_address
from agentenv_host.plugin.errors import HostError, InvalidError
from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.runtime import DEFAULT_HOME
from agentenv_host.snapshots.manifest import Size
from agentenv_host.text_files import read_text

DEFAULT_FILE = Path("/etc/agentenv/config.toml")
VARIABLES = {"home": "AGENTENV_HOME", "api_key": "AGENTENV_API_KEY", "timeout_scale": "AGENTENV_TIMEOUT_SCALE"}

SettingsT = TypeVar("SettingsT", bound=Settings)


def _is_address(address: str) -> str:
    split_address(address)
    return address


_Address = Annotated[str, AfterValidator(_is_address)]
_AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.resolve())]


class TlsSettings(Settings):
    listen: _Address
    certificate: Path
    key: Path


class AgentSettings(Settings):
    table = "agent"
    live, fixed = True, ("home", "listen", "timeout_scale", "tls")
    home: _AbsolutePath = DEFAULT_HOME
    cache: _AbsolutePath | None = None
    """Where setup keeps its downloads and builds. `<home>/cache` by default."""
    listen: _Address = DEFAULT_LISTEN
    api_key: str | None = Field(default=None, pattern=r"^[!-~]+$")
    timeout_scale: float = Field(default=1.0, gt=0, le=1000)
    domain: str | None = Field(default=None, pattern=r"^[a-z0-9.-]+(:\d{1,5})?$")
    """What `<port>-<id>.` and `api.` go in front of, with the TLS port unless that is 443."""
    tls: TlsSettings | None = None


class ProviderSettings(Settings):
    table = "providers"
    supervisor: str = "auto"
    vmm: str = "auto"
    storage: str = "auto"
    network: str = "auto"
    density: str = "auto"
    proxy: str = "auto"
    images: str = "auto"
    store: str = "auto"
    cluster: str = "auto"


class SandboxSettings(Settings):
    table = "sandboxes"
    live, fixed = True, ("parallel_starts",)
    cpu_count: int = Field(default=1, ge=1, le=32)
    memory_mib: int = Field(default=512, ge=128)
    """With `cpu_count`, the size of a sandbox whose create names none."""
    max_memory_mib: int = Field(default=65536, ge=128)
    parallel_starts: int = Field(default=2 * (os.cpu_count() or 1), ge=1)
    hibernate_after_s: int = Field(default=0, ge=0)
    """For a sandbox whose create names no time. Zero is never."""
    disk_mib_per_s: int = Field(default=1024, ge=1)
    disk_requests_per_s: int = Field(default=100_000, ge=1)
    endings_kept_s: int = Field(default=86400, ge=1)
    """How long the API goes on saying why a sandbox ended."""

    def size(self, cpu_count: int | None = None, memory_mib: int | None = None, *, usual: Size | None = None) -> Size:
        """What a client asks for, and otherwise `usual` or the default."""
        if (memory_mib or 0) > self.max_memory_mib:
            raise InvalidError(
                f"a sandbox may have at most {self.max_memory_mib} MiB", hint="see sandboxes.max_memory_mib"
            )
        rest = usual or self
        return Size(cpu_count=cpu_count or rest.cpu_count, memory_mib=memory_mib or rest.memory_mib)


class CapacitySettings(Settings):
    table = "capacity"
    live = True
    memory_mib: int | None = Field(default=None, ge=1)
    """What VMs may hold in all. By default, whatever the host has available."""
    memory_overcommit: float = Field(default=16, ge=1)
    reclaim_below: float = Field(default=0.2, ge=0, lt=1)
    refuse_below: float = Field(default=0.1, ge=0, lt=1)
    hibernate_below: float = Field(default=0.05, ge=0, lt=1)
    """These three are shares of the memory that are free."""
    disk_overcommit: float = Field(default=200, ge=1)
    min_free_disk_mib: int = Field(default=1024, ge=0)
    max_vms: int = Field(default=4096, ge=1)
    max_waiting: int = Field(default=1000, ge=1)
    max_wait_s: float = Field(default=20, ge=0)

    @model_validator(mode="after")
    def _are_in_order(self) -> Self:
        if not self.hibernate_below <= self.refuse_below <= self.reclaim_below:
            raise ValueError("hibernate_below, refuse_below and reclaim_below must rise in that order")
        return self


class PoolSettings(Settings):
    table = "pool"
    live = True
    slots: int = Field(default=24, ge=0, le=4096)
    """Kept ready, each with its network and its disk's device."""
    vmms: int = Field(default=16, ge=0)
    """How many of those also have their VMM started, if it is one that can be."""
    loaded: int = Field(default=4, ge=0)
    """How many of those VMMs have loaded the snapshot that creates keep asking for."""


class TemplateSettings(Settings):
    table = "templates"
    live = True
    fixed = "cache_mib", "disk_gib", "parallel_transfers", "parallel_builds", "max_jobs", "ready_timeout_s"
    cache_mib: int = Field(default=100 << 10, ge=0)
    """For all that can be fetched or made again."""
    disk_gib: int = Field(default=16, ge=1, le=1024)
    """The filesystem that images are converted into."""
    aliases: dict[str, str] = Field(default={})
    """From the name of an image or template to the one to use in its place."""
    image_metadata_key: str | None = None
    parallel_transfers: int = Field(default=4, ge=1)
    parallel_builds: int = Field(default=4, ge=1)
    max_jobs: int = Field(default=1000, ge=1)
    step_timeout_s: int = Field(default=3600, ge=1)
    ready_timeout_s: int = Field(default=600, ge=1)


class PluginSettings(Settings):
    table = "plugins"
    live = True
    review_timeout_s: float = Field(default=10, gt=0)


_CORE = (
    AgentSettings,
    ProviderSettings,
    SandboxSettings,
    CapacitySettings,
    PoolSettings,
    TemplateSettings,
    PluginSettings,
)


class _Table(Generic[SettingsT]):
    def __init__(self, model: type[SettingsT]) -> None:
        self._name = model.table

    def __get__(self, config: "Config", owner: type) -> SettingsT:
        return cast(SettingsT, config.tables[self._name])


class Config:
    """A reload replaces the live tables, so keep this rather than one of those."""

    agent = _Table(AgentSettings)
    providers = _Table(ProviderSettings)
    sandboxes = _Table(SandboxSettings)
    capacity = _Table(CapacitySettings)
    pool = _Table(PoolSettings)
    templates = _Table(TemplateSettings)
    plugins = _Table(PluginSettings)

    def __init__(self, tables: dict[str, Settings]) -> None:
        self.tables = tables

    def apply(self, newer: "Config") -> list[str]:
        """Returns the changed keys that it has left as they were, since they need a restart."""
        left = []
        for name, old in self.tables.items():
            new = newer.tables[name]
            kept = {key: getattr(old, key) for key in (old.fixed if old.live else type(old).model_fields)}
            left += [f"{name}.{key}" for key, value in kept.items() if getattr(new, key) != value]
            self.tables[name] = new.model_copy(update=kept)
        return left


def load_config(plugin_models: Sequence[type[Settings]], environment: Mapping[str, str] = os.environ) -> Config:
    path, tables = _read(environment)
    models: list[type[Settings]] = [*_CORE, *sorted(plugin_models, key=lambda model: model.table)]
    known = [model.table for model in models]
    for name in known:
        if known.count(name) > 1:
            raise HostError(f"a plugin claims the table [{name}], which is the agent's own", hint="uninstall it")
    for name in tables:
        if name not in known:
            raise InvalidError(f"{path}: unknown table [{name}]", hint=_nearest(name, known))
    return Config({model.table: _validate(model, tables, path, environment) for model in models})


def load_agent_settings(environment: Mapping[str, str] = os.environ) -> AgentSettings:
    """The one table that a client needs, without loading any plugin."""
    path, tables = _read(environment)
    return _validate(AgentSettings, tables, path, environment)


def _read(environment: Mapping[str, str]) -> tuple[Path, dict[str, Any]]:
    named = environment.get("AGENTENV_CONFIG")
    path = Path(named) if named else DEFAULT_FILE
    try:
        tables = tomllib.loads(read_text(path)) if named or path.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise InvalidError(f"{path}: {error}") from error
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InvalidError(f"{path}: {name} is outside any table", hint="put it under a line such as [agent]")
    return path, tables


def _validate(model: type[SettingsT], tables: dict[str, Any], path: Path, environment: Mapping[str, str]) -> SettingsT:
    variables = VARIABLES if issubclass(model, AgentSettings) else {}
    overrides = {key: environment[name] for key, name in variables.items() if environment.get(name)}
    try:
        return model.model_validate({**tables.get(model.table, {}), **overrides})
    except ValidationError as error:
        # A misspelt key also leaves the right one missing.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        where = VARIABLES[key] if key in overrides else f"{path}: {model.table}.{key}".removesuffix(".")
        if problem["type"] == "extra_forbidden":
            raise InvalidError(f"{where} is not a setting", hint=_nearest(key, _keys(model))) from None
        raise InvalidError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None


def _keys(model: type[BaseModel]) -> list[str]:
    """With those of its subtables."""
    keys = list(model.model_fields)
    for name, field in model.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not model:
                keys += [f"{name}.{key}" for key in _keys(kind)]
    return keys


def _nearest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"known: {', '.join(known)}"
