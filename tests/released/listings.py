"""Lists what clients, operators and plugins rely on, from public surfaces only.

A listing maps a name to facts about it. A later version may add names and facts, but may remove none. A fact that
starts with REQUIRES is a demand on the user, so for those it is the other way round.
"""

import enum
import hashlib
import importlib
import inspect
import json
import re
from importlib.metadata import distribution

import click
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from agentenv_host.cli import main
from tests.hosts.host import REPOSITORY
from tests.released import RECORDED

REQUIRES = "requires "
DEPEND_ON_THE_HOST = {"sandboxes.parallel_starts", "oci.docker_config"}
EXAMPLE = REPOSITORY / "examples/team_quota"


def released(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def breaks(before, now):
    found = [f"{name} is gone" for name in before if name not in now]
    for name in before.keys() & now.keys():
        old, new = set(before[name]), set(now[name])
        found += [f"{name} has lost: {fact}" for fact in old - new if not fact.startswith(REQUIRES)]
        found += [f"{name} now {fact}" for fact in new - old if fact.startswith(REQUIRES)]
    return sorted(found)


# Over HTTP.


def routes(host):
    """Each JSON object of a request or a reply has an entry, with its fields."""
    document, listing = host.api("GET", "/openapi.json").raise_for_status().json(), {}

    def walk(name, schema, *, is_request):
        if reference := schema.get("$ref"):
            schema = document["components"]["schemas"][reference.rpartition("/")[2]]
        for choice in schema.get("anyOf", ()):
            walk(name, choice, is_request=is_request)
        for contents in (schema.get("items"), schema.get("additionalProperties")):
            if isinstance(contents, dict):
                walk(f"{name}[]", contents, is_request=is_request)
        if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
            listing.setdefault(name, []).extend(f"can be {value}" for value in values)
        if fields := schema.get("properties"):
            required = schema.get("required", ()) if is_request else ()
            listing.setdefault(name, []).extend([*fields, *(REQUIRES + field for field in required)])
            for field, inner in fields.items():
                walk(f"{name}.{field}", inner, is_request=is_request)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            query = [each for each in operation["parameters"] if each["in"] == "query"]
            listing[route] = [
                *(f"status {status}" for status in operation["responses"] if status != "default"),
                *(f"?{each['name']}" for each in query),
                *(f"{REQUIRES}?{each['name']}" for each in query if each["required"]),
            ]
            for content in operation.get("requestBody", {}).get("content", {}).values():
                walk(f"{route} request", content["schema"], is_request=True)
            for status, reply in operation["responses"].items():
                for content in reply.get("content", {}).values():
                    walk("error" if status == "default" else f"{route} reply", content["schema"], is_request=False)
    return {name: list(dict.fromkeys(facts)) for name, facts in listing.items()}


def metrics(host):
    """A label shows only in a sample, so the agent must have ended a sandbox and seen a plugin fail."""
    listing = {}
    for family in text_string_to_metric_families(host.api("GET", "/metrics").raise_for_status().text):
        if not family.name.endswith("_created"):  # the client library's own
            labels = sorted({label for sample in family.samples for label in sample.labels})
            names = sorted({sample.name for sample in family.samples} - {family.name})
            listing[family.name] = [family.type, *(f"label {each}" for each in labels), *names]
    return listing


# On the command line.


def commands():
    (block_server,) = distribution("agentenv-host").entry_points.select(name="agentenv-blockd")
    return _commands("agentenv", main) | _commands("agentenv-blockd", block_server.load())


def _commands(name, command):
    context, facts, position = click.Context(command), [], 0
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            position += 1
            spellings = [f"argument {position}"]
        else:
            spellings = [flag + ("" if parameter.is_flag else " VALUE") for flag in parameter.opts]
        facts += [*spellings, *parameter.secondary_opts]
        facts += [f"{spellings[-1]} can be {choice}" for choice in getattr(parameter.type, "choices", ())]
        facts += [f"{spellings[-1]} repeats"] * (parameter.multiple or parameter.nargs == -1)
        facts += [f"${parameter.envvar}"] * bool(parameter.envvar)
        facts += [REQUIRES + max(spellings, key=len)] * parameter.required
    listing = {name: facts}
    if isinstance(command, click.Group):
        for each in command.list_commands(context):
            listing |= _commands(f"{name} {each}", command.get_command(context, each))
    return listing


def shown_settings(config_file, **variables):
    """By `table.key`, as `agentenv config` shows them."""
    unset = dict.fromkeys(("AGENTENV_HOME", "AGENTENV_API_KEY", "AGENTENV_TIMEOUT_SCALE"))
    environment = unset | variables | {"AGENTENV_CONFIG": str(config_file)}
    done = CliRunner().invoke(main, ["config", "--json"], env=environment)
    assert done.exit_code == 0, done.output
    return {f"{table}.{key}": value for table, keys in json.loads(done.stdout).items() for key, value in keys.items()}


def settings():
    defaults = shown_settings("/dev/null")
    return {key: [] if key in DEPEND_ON_THE_HOST else [f"default {json.dumps(defaults[key])}"] for key in defaults}


def entry_points():
    """Their names, which stored layers and other packages refer to. The code behind one may move."""
    listing = {}
    for entry in distribution("agentenv-host").entry_points:
        entry.load()
        listing.setdefault(entry.group, []).append(entry.name)
    return listing


# In Python.


def python_api(names):
    """Describes those `module:name` that can be imported. One may be defined elsewhere, and a member inherited."""
    listing = {}
    for name in names:
        module, _, attribute = name.partition(":")
        if "." not in attribute and attribute in (found := _names_in(module)):
            listing |= _describe(name, found[attribute])
    return listing


def _names_in(module):
    try:
        return vars(importlib.import_module(module))
    except ModuleNotFoundError:
        return {}


def _describe(name, value):
    if not inspect.isclass(value):
        return {name: _signature(value) if inspect.isfunction(value) else []}
    if issubclass(value, enum.Enum):
        return {name: [f"{member.name} = {member.value}" for member in value]}

    ours = [base for base in value.__mro__ if base.__module__.startswith("agentenv_host.")]
    bases = [base for base in value.__mro__[1:-1] if base in ours or base.__module__ == "builtins"]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    members = sorted(member for member in members if not member.startswith(("_", "model_", "pytestmark")))
    facts = [f"is a {base.__name__}" for base in bases if not base.__name__.startswith("_")]
    facts += [f"has {member}" for member in members]
    if inspect.isfunction(value.__init__):
        facts += _signature(value)
    # A subclass has to accept all that its callers may pass, so even an optional parameter is a new demand.
    for member in sorted(getattr(value, "__abstractmethods__", ())):
        method = getattr(value, member)
        parameters = inspect.signature(method).parameters if inspect.isfunction(method) else ()
        facts.append(f"{REQUIRES}an implementation of {member}({', '.join(parameters)})")

    listing = {name: facts}
    for member in members:
        method = getattr(value, member, None)
        if (inspect.isfunction(method) or inspect.ismethod(method)) and not member.startswith("test_"):
            listing[f"{name}.{member}"] = _signature(method)
    return listing


def _signature(function):
    parameters = inspect.signature(function).parameters
    if hasattr(function, "agentenv_spec"):  # a hook, of whose parameters a plugin names those that it wants
        return [f"gives {name}" for name in parameters]
    facts = ["async" if inspect.iscoroutinefunction(function) else "sync"]
    for position, (name, parameter) in enumerate(parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.append("takes *" if parameter.kind is parameter.VAR_POSITIONAL else "takes **")
        elif name != "self":
            facts.append(f"takes {name}" + ("" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"))
            facts += [REQUIRES + name] * (parameter.default is parameter.empty)
    return facts


def example_digests():
    """Without its README, whose links follow the manual."""
    files = [EXAMPLE / "pyproject.toml", *EXAMPLE.glob("*.py"), *EXAMPLE.glob("t*/**/*.py")]
    return {str(path.relative_to(EXAMPLE)): hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(files)}
