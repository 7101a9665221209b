"""Reads the configuration: a TOML file, if there is one, under a few environment variables.

A command finds the agent by the table [agent]. A hook gets its own table from `Host.settings`.
"""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from agentenv_host.plugin.address import DEFAULT_LISTEN, split_address
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.host import Settings, SettingsT
from agentenv_host.plugin.runtime import DEFAULT_HOME
from agentenv_host.plugin.text import read_text

DEFAULT_FILE = Path("/etc/agentenv/config.toml")
VARIABLES = {"home": "AGENTENV_HOME", "api_key": "AGENTENV_API_KEY", "timeout_scale": "AGENTENV_TIMEOUT_SCALE"}


def _is_address(address: str) -> str:
    split_address(address)
    return address


_Address = Annotated[str, AfterValidator(_is_address)]
_AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.resolve())]


class TlsSettings(Settings):
    listen: _Address
    certificate: Path
    key: Path
    client_authority: Path | None = None
    """With it, clients are asked for a certificate. Only a cluster's nodes may need one."""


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


def load_agent_settings(environment: Mapping[str, str] = os.environ) -> AgentSettings:
    """The one table that a client needs, without loading any plugin."""
    path, tables = read_tables(environment)
    return validate_table(AgentSettings, tables, path, environment)


def read_tables(environment: Mapping[str, str]) -> tuple[Path, dict[str, Any]]:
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


def validate_table(
    model: type[SettingsT], tables: dict[str, Any], path: Path, environment: Mapping[str, str]
) -> SettingsT:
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
            raise InvalidError(f"{where} is not a setting", hint=did_you_mean(key, _keys(model))) from None
        raise InvalidError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None


def _keys(model: type[BaseModel]) -> list[str]:
    """With those of its subtables."""
    keys = list(model.model_fields)
    for name, field in model.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not model:
                keys += [f"{name}.{key}" for key in _keys(kind)]
    return keys


def did_you_mean(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"known: {', '.join(known)}"
