"""From a Dockerfile to a recipe, by BuildKit's rules. Only the stages that the target needs are read."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from agentenv_host.plugin import cpu
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.manifest import Defaults, ImageSettings
from agentenv_plugins.builder.add_sources import AddSources, without_passwords
from agentenv_plugins.builder.build_context import BuildContext
from agentenv_plugins.builder.dockerfile_copies import Inputs, copy_steps
from agentenv_plugins.builder.dockerfile_runs import is_true, run_step
from agentenv_plugins.builder.dockerfile_settings import changed_by
from agentenv_plugins.builder.dockerfile_syntax import Flags, Line, Scope, parse
from agentenv_plugins.builder.expansion import Expansion, TooLongError
from agentenv_plugins.builder.recipe import (
    DEFAULT_PATH,
    MAX_STAGES,
    MAX_STEPS,
    Env,
    Recipe,
    Settings,
    Stage,
    Step,
    User,
    Workdir,
    digest_of,
)

MAX_FROM_LINES = MAX_SETTINGS_LINES = 1000

_PLATFORM = f"linux/{cpu.OCI_ARCHITECTURE}"
_OUR_PLATFORM = re.compile(
    rf"linux|(linux/)?({cpu.OCI_ARCHITECTURE}|{cpu.ARCHITECTURE.replace('_', '[_-]')})(/v[1-4])?", re.IGNORECASE
)
_PARTS = {"PLATFORM": _PLATFORM, "OS": "linux", "OSVERSION": "", "ARCH": cpu.OCI_ARCHITECTURE, "VARIANT": ""}
_AUTOMATIC = {side + name: value for side in ("TARGET", "BUILD") for name, value in _PARTS.items()}
_PROXIES = "http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"
_NO_ONBUILD = "BUILDKIT_DISABLE_ONBUILD"
_OTHER_SYNTAX = re.compile(
    r"\A(?:#[^=\n]*=.*\n)*?#\s*syntax\s*=\s*(?!\S*docker/dockerfile(?:-upstream)?(?![\w-]))(\S+)", re.I
)


@dataclass(frozen=True)
class Options:
    context: BuildContext
    add_sources: AddSources
    defaults_of: Callable[[str], Defaults]
    """Of an image or a template, by its name."""
    warn: Callable[[str], None]
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None


@dataclass
class _Section:
    """A stage as it is written."""

    start: Line
    name: str | None
    lines: list[Line] = field(default_factory=list)


@dataclass
class _Draft:
    """A stage as far as it has been read."""

    scope: Scope
    environment: dict[str, str]
    settings: ImageSettings
    steps: list[Step] = field(default_factory=list)
    has_own_cmd: bool = False


def translate(text: str, options: Options) -> Recipe:
    for number in (number for number, line in enumerate(text.split("\n"), 1) if "\0" in line):
        raise InvalidError(f"Dockerfile, line {number}: it has a NUL character", hint="save the file as UTF-8")
    try:
        tree = parse(text)
    except ValueError as error:
        hint = "its last line must be its name alone, with no spaces" if "unterminated heredoc" in str(error) else None
        raise InvalidError(str(error), hint=hint) from None
    if found := _OTHER_SYNTAX.match(text):
        options.warn(f"the file is read as a plain Dockerfile, not by {found[1][:200]}")
    return _Translator(tree.instructions, tree.escape_token, options).recipe()


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InvalidError(f"{place}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    except (ValueError, TooLongError) as error:
        raise InvalidError(f"{place}: {error}") from None


def _place(line: Line) -> str:
    return f"Dockerfile, line {line.start_line}"


class _Translator:
    def __init__(self, lines: list[Line], escape: str, options: Options) -> None:
        self._options = options
        self._global = Scope(escape, Expansion())
        self._global_lines: list[Line] = []
        self._sections: list[_Section] = []
        self._declared = {word.partition("=")[0] for line in lines if line.name == "ARG" for word in line.args}
        self._stages: list[Stage] = []
        self._read: dict[int, tuple[int, _Draft]] = {}
        """By the number of a section: its number among the stages, and how it ended."""
        self._begun = self._settings_lines = 0
        for line in lines:
            with _blaming(_place(line)):
                self._sort(line)

    def _sort(self, line: Line) -> None:
        if line.name == "FROM":
            if len(line.args) != 1 and (len(line.args) != 3 or line.args[1].upper() != "AS"):
                raise ValueError(f"write FROM IMAGE or FROM IMAGE AS NAME, not {line.original[:200]!r}")
            if len(self._sections) == MAX_FROM_LINES:
                raise ValueError(f"a Dockerfile may have at most {MAX_FROM_LINES} FROM lines")
            self._sections.append(_Section(line, line.args[2].lower() if line.args[1:] else None))
        elif self._sections or line.name == "ARG":
            (self._sections[-1].lines if self._sections else self._global_lines).append(line)
        else:
            raise ValueError(f"{line.name} comes before any FROM")

    def recipe(self) -> Recipe:
        given, target = self._options.arguments, self._options.target
        if not self._sections:
            raise InvalidError("the Dockerfile has no FROM")
        if (last := self._section_called(target) if target else len(self._sections) - 1) is None:
            names = ", ".join(section.name for section in self._sections if section.name)
            raise InvalidError(f"the Dockerfile has no stage {target!r}", hint=f"it has {names}" if names else None)
        automatic = _AUTOMATIC | {"TARGETSTAGE": target or self._sections[-1].name or "default"}
        self._global.variables = {name: given.get(name, value) for name, value in automatic.items()}
        for line in self._global_lines:
            with _blaming(_place(line)):
                self._declare(line, self._global)
        self._stage(last)

        proxies = {name.lower(): given[name] for name in sorted(given) if name.lower() in _PROXIES}
        for name in sorted(given.keys() - self._declared - automatic.keys() - {_NO_ONBUILD}):
            if name.lower() not in proxies:
                self._options.warn(f"no ARG declares {name}")
        proxies = {each: value for name, value in proxies.items() if value for each in (name, name.upper())}
        with _blaming("Dockerfile"):
            return Recipe.model_validate({"stages": self._stages, "escape": self._global.escape, "proxies": proxies})

    def _section_called(self, name: str, before: int | None = None) -> int | None:
        sections = self._sections[:before]
        return next((n for n in reversed(range(len(sections))) if sections[n].name == name.lower()), None)

    def _stage(self, number: int) -> tuple[int, _Draft]:
        if number not in self._read:
            section = self._sections[number]
            with _blaming(_place(section.start)):
                self._count_stage()
                base, base_digest, draft = self._start(section.start, number)
                triggers, draft.settings = draft.settings.on_build, draft.settings.model_copy(update={"on_build": ()})
                disabled = self._options.arguments.get(_NO_ONBUILD, self._global.variables.get(_NO_ONBUILD))
                triggers = () if disabled and is_true(_NO_ONBUILD, disabled) else triggers
            for trigger in triggers:
                place = f"{_place(section.start)}: the base's ONBUILD {without_passwords(trigger)[:100]!r}"
                with _blaming(place):
                    if len(lines := parse(trigger).instructions) != 1 or lines[0].name == "FROM":
                        raise ValueError("it must be one instruction, other than FROM")
                    self._take(lines[0], draft, number, place, "ONBUILD ")
            for line in section.lines:
                with _blaming(_place(line)):
                    self._take(line, draft, number, _place(line))
            with _blaming(_place(section.start)):
                settings = Settings.of(draft.settings)
                self._stages.append(
                    Stage(base=base, base_digest=base_digest, steps=tuple(draft.steps), settings=settings)
                )
            self._read[number] = len(self._stages) - 1, draft
        return self._read[number]

    def _count_stage(self) -> None:
        self._begun += 1
        if self._begun > MAX_STAGES:
            raise ValueError(f"a build may need at most {MAX_STAGES} stages")

    def _start(self, line: Line, number: int) -> tuple[int | str | None, str | None, _Draft]:
        """The base, the digest of its defaults, and the stage before its first instruction."""
        if (word := Flags(line, single=("platform",)).text("platform")) and not _OUR_PLATFORM.fullmatch(
            platform := self._global.expand(word)
        ):
            raise ValueError(f"only {_PLATFORM} can be built, not {platform[:64]!r}")
        if not (name := self._global.expand(line.args[0])):
            raise ValueError(f"{line.args[0][:200]} is empty; give its ARG a value, before the first FROM")
        if (section := self._section_called(name, number)) is not None:
            base, parent = self._stage(section)
            draft = self._draft(parent.environment, parent.settings)
            arguments = {key: value for key, value in parent.scope.variables.items() if key not in parent.environment}
            self._set(draft, "ARG", arguments, build_only=True)
            return base, None, draft

        defaults = Defaults(user="root") if name == "scratch" else self._options.defaults_of(name)
        draft = self._draft(defaults.environment, defaults.image)
        self._set(draft, "ENV PATH", {} if "PATH" in draft.environment else {"PATH": DEFAULT_PATH})
        if name == "scratch":
            draft.steps.append(Workdir(label="WORKDIR /", path="/"))
            return None, None, draft
        return name, digest_of(defaults), draft

    def _draft(self, environment: Mapping[str, str], settings: ImageSettings) -> _Draft:
        return _Draft(replace(self._global, variables=dict(environment)), dict(environment), settings)

    def _take(self, line: Line, draft: _Draft, number: int, place: str, prefix: str = "") -> None:
        if not line.args and line.name not in ("CMD", "ENTRYPOINT"):
            raise ValueError(f"{line.name} needs arguments")
        scope, label = draft.scope, without_passwords(" ".join([prefix + line.name, *line.original.split()[1:]]))
        inputs = Inputs(
            self._options.context,
            self._options.add_sources,
            lambda name: self._origin(name, number),
            lambda text: self._options.warn(f"{place}: {text}"),
        )
        if line.name in ("ARG", "ENV", "WORKDIR", "USER"):
            Flags(line)
        match line.name:
            case "RUN":
                draft.steps.append(run_step(line, label, scope, draft.settings, inputs))
            case "COPY" | "ADD":
                draft.steps += copy_steps(line, label, scope, inputs)
            case "ARG":
                self._set(draft, label, self._declare(line, scope), build_only=True)
            case "ENV":
                self._set(draft, label, scope.pairs(line))
            case "WORKDIR":
                draft.steps.append(Workdir(label=label, path=scope.literal(scope.expand(line.args[0]))))
            case "USER":
                draft.steps.append(User(label=label, user=scope.literal(scope.expand(line.args[0]))))
            case _:
                self._settings_lines += 1
                if self._settings_lines > MAX_SETTINGS_LINES:
                    raise ValueError(f"a build may have at most {MAX_SETTINGS_LINES} lines such as LABEL and EXPOSE")
                draft.settings = changed_by(line, draft.settings, scope, has_own_cmd=draft.has_own_cmd)
                draft.has_own_cmd |= line.name == "CMD"
        if len(draft.steps) > MAX_STEPS:
            raise ValueError(f"a stage may have at most {MAX_STEPS} steps")

    def _declare(self, line: Line, scope: Scope) -> dict[str, str]:
        """Returns those that have got a value."""
        values = {}
        for name, has_default, default in (word.partition("=") for word in line.args):
            self._declared.add(name)
            if name in self._options.arguments:
                values[name] = self._options.arguments[name]
            elif has_default:
                values[name] = scope.expand(default)
            elif name in self._global.variables:
                values[name] = scope.expansion.counted(self._global.variables[name])
            else:
                continue
            scope.update({name: values[name]})
        return values

    def _set(self, draft: _Draft, label: str, variables: dict[str, str], *, build_only: bool = False) -> None:
        draft.scope.update(variables)
        draft.environment |= {} if build_only else variables
        if pairs := tuple((draft.scope.literal(name), draft.scope.literal(text)) for name, text in variables.items()):
            draft.steps.append(Env(label=label, variables=pairs, build_only=build_only))

    def _origin(self, word: str, current: int) -> int | str:
        if not (name := self._global.expand(word)):
            raise ValueError(f"{word[:200]} is empty; only an ARG before the first FROM can name a stage or an image")
        if (section := int(name) if re.fullmatch("[0-9]{1,9}", name) else self._section_called(name)) is not None:
            if section >= current:
                raise ValueError(f"the stage {name[:64]!r} must come before the one that uses it")
            return self._stage(section)[0]
        if name != "scratch":
            return name
        self._count_stage()
        self._stages.append(Stage(base=None))
        return len(self._stages) - 1
