"""The core's tables of the configuration, and reloading them."""

import os
from collections.abc import Mapping, Sequence
from typing import Generic, Self, cast

from pydantic import Field, model_validator

from agentenv_host.plugin.config_file import AgentSettings, did_you_mean, read_tables, validate_table
from agentenv_host.plugin.errors import HostError, InvalidError
from agentenv_host.plugin.host import Settings, SettingsT
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.templates import TemplateSettings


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
    filesystem: str = "auto"
    guest: str = "auto"
    builder: str = "auto"
    jailer: str = "auto"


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
    max_memory_patch_mib: int = Field(default=48, ge=0, le=1024)
    """The most that a resume, or a fork's children together, copy in order to share their template's memory."""
    endings_kept_s: int = Field(default=86400, ge=1)
    """How long the API goes on saying why a sandbox ended."""
    drain_grace_s: float = Field(default=5, ge=0, le=30)
    """How long the open requests of a sandbox that is about to move may take to finish."""
    drain_moving_s: float = Field(default=600, ge=0)
    """For how long a drain moves running sandboxes a few at a time, before it pauses all the rest."""

    @model_validator(mode="after")
    def _allows_the_default(self) -> Self:
        if self.memory_mib > self.max_memory_mib:
            raise ValueError(f"memory_mib, {self.memory_mib}, is above max_memory_mib, {self.max_memory_mib}")
        return self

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


class StoreSettings(Settings):
    table = "store"
    live = True
    upload_paused_after_s: float = Field(default=30, ge=0)
    """How long a sandbox stays paused before it is uploaded unasked."""
    upload_mib_per_s: int = Field(default=256, ge=1)
    contended_upload_mib_per_s: int = Field(default=32, ge=1)
    """The limit while guests are fetching remote layers."""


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
    StoreSettings,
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
    store = _Table(StoreSettings)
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
    path, tables = read_tables(environment)
    models: list[type[Settings]] = [*_CORE, *sorted(plugin_models, key=lambda model: model.table)]
    known = [model.table for model in models]
    for name in known:
        if known.count(name) > 1:
            raise HostError(f"a plugin claims the table [{name}], which is the agent's own", hint="uninstall it")
    for name in tables:
        if name not in known:
            raise InvalidError(f"{path}: unknown table [{name}]", hint=did_you_mean(name, known))
    config = Config({model.table: validate_table(model, tables, path, environment) for model in models})
    for size in config.templates.prepared_sizes:
        if not (1 <= size.cpu_count <= 32 and 128 <= size.memory_mib <= config.sandboxes.max_memory_mib):
            hint = "it has 1 to 32 vCPUs, and from 128 MiB to sandboxes.max_memory_mib"
            raise InvalidError(f"{path}: templates.prepared_sizes: no sandbox can have {size}", hint=hint)
    return config
