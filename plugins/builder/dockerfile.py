"""From a Dockerfile to a recipe. The agent replaces most variables, since only it knows the base image's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    ShellLex,
    chomp_heredoc_content,
    parse_dockerfile_ast,
    parse_heredoc,
)

from agentenv_host.plugin.errors import InvalidError
from agentenv_plugins.builder.build_context import BuildContext
from agentenv_plugins.builder.recipe import (
    MAX_STAGES,
    MAX_STEPS,
    Copy,
    Env,
    Recipe,
    Run,
    Step,
    User,
    Workdir,
    literal_word,
)

_PLATFORM = {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64"}
_AUTOMATIC = {side + name: value for side in ("TARGET", "BUILD") for name, value in _PLATFORM.items()}
_WITHOUT_EFFECT = ("EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_SCRIPT = 'f=/dev/shm/script.$$; printf %s "$1" >$f; chmod +x $f; $f; status=$?; rm $f; exit $status'


@dataclass
class _Draft:
    name: str | None
    base: int | str | None
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    environment: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)


def translate(
    text: str, context: BuildContext, arguments: Mapping[str, str], target: str | None, warn: Callable[[str], None]
) -> Recipe:
    try:
        tree = parse_dockerfile_ast(text)
    except ValueError as error:
        raise InvalidError(str(error)) from None
    translator = _Translator(tree.escape_token, context, arguments, warn)
    for instruction in tree.instructions:
        if instruction.name == "FROM" and target and translator.has_reached(target):
            break
        try:
            translator.take(instruction)
        except ValueError as error:
            raise InvalidError(f"Dockerfile, line {instruction.start_line}: {error}") from None
    if not translator.stages or (target and not translator.has_reached(target)):
        raise InvalidError(f"the Dockerfile has no stage {target!r}" if target else "the Dockerfile has no FROM")
    for name in arguments.keys() - translator.declared:
        warn(f"no ARG declares {name}")
    stages = [{"base": draft.base, "steps": draft.steps} for draft in translator.stages]
    try:
        return Recipe.model_validate({"stages": stages, "escape": tree.escape_token})
    except ValueError:
        raise InvalidError(f"a Dockerfile may have {MAX_STAGES} stages of {MAX_STEPS} steps, and no NUL") from None


class _Translator:
    def __init__(
        self, escape: str, context: BuildContext, given: Mapping[str, str], warn: Callable[[str], None]
    ) -> None:
        self._escape = escape
        self._context = context
        self._given = given
        self._warn = warn
        self._global = dict(_AUTOMATIC)
        self.declared: set[str] = set()
        self.stages: list[_Draft] = []

    def has_reached(self, target: str) -> bool:
        return bool(self.stages) and self.stages[-1].name == target.lower()

    def take(self, line: DockerfileInstruction) -> None:
        if not line.args:
            raise ValueError(f"{line.name[:64]} needs arguments")
        label = " ".join([line.name, *line.original.split()[1:]])
        if line.name == "FROM":
            self._begin_stage(line)
        elif line.name == "ARG":
            self._declare(line, label)
        elif not self.stages:
            raise ValueError(f"{line.name[:64]} comes before any FROM")
        elif step := self._step(line, label, self.stages[-1]):
            self.stages[-1].steps.append(step)

    def _begin_stage(self, line: DockerfileInstruction) -> None:
        platform = self._expand(_flags(line, "platform").get("platform", _PLATFORM["PLATFORM"]), self._global)
        if platform != _PLATFORM["PLATFORM"]:
            raise ValueError(f"only {_PLATFORM['PLATFORM']} can be built, not {platform!r}")
        if len(line.args) != 1 and (len(line.args) != 3 or line.args[1].upper() != "AS"):
            raise ValueError("write FROM IMAGE or FROM IMAGE AS NAME")
        image = self._expand(line.args[0], self._global)
        draft = _Draft(
            line.args[2].lower() if line.args[1:] else None, None if image == "scratch" else self._origin(image)
        )
        if isinstance(draft.base, int):
            parent = self.stages[draft.base]
            draft.shell, draft.environment = parent.shell, dict(parent.environment)
            draft.arguments = dict(parent.arguments)
            pairs = tuple((name, self._literal(value)) for name, value in parent.arguments.items())
            draft.steps += [Env(label="ARG", variables=pairs, build_only=True)] if pairs else []
        self.stages.append(draft)

    def _declare(self, line: DockerfileInstruction, label: str) -> None:
        for name, has_default, default in (argument.partition("=") for argument in line.args):
            self.declared.add(name)
            if name in self._given or (not has_default and name in self._global):
                word = self._literal(self._given.get(name, self._global.get(name, "")))
            elif has_default:
                word = default
            else:
                continue
            if self.stages:
                self.stages[-1].arguments[name] = self._expand(word)
                self.stages[-1].steps.append(Env(label=label, variables=((name, word),), build_only=True))
            else:
                self._global[name] = self._expand(word, self._global)

    def _step(self, line: DockerfileInstruction, label: str, stage: _Draft) -> Step | None:
        match line.name:
            case "RUN":
                return Run(label=label, argv=self._argv(line, stage.shell))
            case "COPY" | "ADD":
                return self._copy(line, label)
            case "ENV":
                pairs = tuple(zip(line.args[::3], line.args[1::3], strict=True))
                stage.environment |= {self._expand(name): self._expand(value) for name, value in pairs}
                return Env(label=label, variables=pairs)
            case "WORKDIR":
                return Workdir(label=label, path=line.args[0])
            case "USER":
                return User(label=label, user=line.args[0])
            case "SHELL" if line.json:
                stage.shell = tuple(line.args)
            case "CMD" | "ENTRYPOINT":
                self._warn(f"line {line.start_line}: {line.name} is not run; pass --start-command to start something")
            case name if name not in _WITHOUT_EFFECT:
                raise ValueError(f"{label[:64]!r} is not supported")
        return None

    def _argv(self, line: DockerfileInstruction, shell: tuple[str, ...]) -> tuple[str, ...]:
        for flag in line.flags:
            if not re.fullmatch(r"--mount=(.*,)?type=cache(,.*)?|--network=default", flag):
                raise ValueError(f"RUN {flag[:64]} is not supported")
            if "cache" in flag:
                self._warn(f"line {line.start_line}: there are no cache mounts, so what is cached stays in the image")
        if line.json:
            return tuple(line.args)
        if len(line.heredocs) == 1 and parse_heredoc(line.args[0]):
            script = _content(line.heredocs[0])
            return ("/bin/sh", "-c", _SCRIPT, "sh", script) if script.startswith("#!") else (*shell, script)
        return *shell, "\n".join([line.args[0], *(doc.content + doc.name for doc in line.heredocs)])

    def _copy(self, line: DockerfileInstruction, label: str) -> Copy:
        flags = _flags(line, "chown", "chmod", "link", *(["from"] if line.name == "COPY" else []))
        *sources, destination = line.args
        if not sources:
            raise ValueError(f"{line.name} needs a source and a destination")
        if not re.fullmatch("[0-7]{0,4}", mode := self._expand(flags.get("chmod", ""))):
            raise ValueError("--chmod takes an octal mode")
        common = {"label": label, "destination": destination, "mode": int(mode, 8) if mode else None}
        if "from" in flags:
            name = self._expand(flags["from"], self._global)
            origin = int(name) if name.isdecimal() else self._origin(name)
            return Copy.model_validate(common | {"sources": sources, "origin": origin, "owner": flags.get("chown", "")})

        inline = {doc.name: self._inline(doc) for doc in line.heredocs}
        patterns = [self._expand(source) for source in sources if not parse_heredoc(source)]
        if any(re.match(r"\w+://|git@", pattern) for pattern in patterns):
            raise ValueError(f"{line.name} from a URL is not supported; use RUN with curl or git")
        upload, names = self._context.select(patterns, inline)
        local = {"sources": [self._literal(name) for name in names], "upload": upload, "unpack": line.name == "ADD"}
        return Copy.model_validate(common | local | {"owner": flags.get("chown", "0:0")})

    def _inline(self, doc: DockerfileHeredoc) -> bytes:
        lexer = ShellLex(self._escape, skip_process_quotes=True, env=self._known(), skip_unset_env=False)
        return (lexer.process_word(_content(doc)) if doc.expand else _content(doc)).encode()

    def _origin(self, name: str) -> int | str:
        return next((number for number, stage in enumerate(self.stages) if stage.name == name.lower()), name)

    def _known(self) -> dict[str, str]:
        return self.stages[-1].arguments | self.stages[-1].environment

    def _expand(self, word: str, known: Mapping[str, str] | None = None) -> str:
        return ShellLex(self._escape, env=known or self._known(), skip_unset_env=False).process_word(word)

    def _literal(self, text: str) -> str:
        return literal_word(text, self._escape)


def _flags(line: DockerfileInstruction, *supported: str) -> dict[str, str]:
    flags = {name: value for name, _, value in (flag.removeprefix("--").partition("=") for flag in line.flags)}
    for name in flags.keys() - set(supported):
        raise ValueError(f"{line.name} --{name[:64]} is not supported")
    return flags


def _content(doc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(doc.content) if doc.chomp else doc.content
