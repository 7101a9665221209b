"""docs/configuration.md has a row for every setting, with its default and whether a reload applies it."""

import re
import tomllib
from typing import get_args

import pytest
from pydantic import TypeAdapter

from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.state.config import load_config
from tests.hosts.host import REPOSITORY

PAGE = (REPOSITORY / "docs/configuration.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^## `\[(\w+)\]`\n(.*?)(?=^## |\Z)", PAGE))
DEPEND_ON_THE_HOST = {"sandboxes.parallel_starts", "oci.docker_config", "proxy.workers"}
IN_WORDS = "described in words"


@pytest.fixture(scope="module")
def models():
    config = load_config(PluginManager().settings(), {"AGENTENV_CONFIG": "/dev/null"})
    return {name: type(table) for name, table in config.tables.items()}


def stated(section):
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| (.+?) \| (\w+) \| \S.* \|$", section)
    return {key: (stated_default(default), reload) for key, default, reload in rows}


def stated_default(cell):
    is_toml = re.fullmatch(r"`([^`]+)`", cell)
    return tomllib.loads(f"value = {is_toml[1]}")["value"] if is_toml else IN_WORDS


def actual(model):
    rows = {}
    for key, field in model.model_fields.items():
        reload = "Yes" if model.live and key not in model.fixed else "No"
        subtables = [
            kind for kind in get_args(field.annotation) if isinstance(kind, type) and issubclass(kind, Settings)
        ]
        if subtables:
            rows |= {f"{key}.{inner}": (IN_WORDS, reload) for inner in subtables[0].model_fields}
        elif field.default is None or f"{model.table}.{key}" in DEPEND_ON_THE_HOST:
            rows[key] = IN_WORDS, reload
        else:
            default = field.get_default(call_default_factory=True)
            rows[key] = TypeAdapter(field.annotation).dump_python(default, mode="json"), reload
    return rows


def test_it_has_exactly_the_tables_that_exist(models):
    assert set(SECTIONS) == set(models)


@pytest.mark.parametrize("table", SECTIONS)
def test_each_key_has_its_default_and_says_whether_a_reload_applies_it(models, table):
    assert stated(SECTIONS[table]) == actual(models[table])
