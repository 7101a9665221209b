"""A Dockerfile's instructions, their flags and their variables. No I/O. Mistakes raise ValueError."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from e2b_dockerfile_utils import (
    DockerfileAst,
    DockerfileHeredoc,
    DockerfileInstruction,
    chomp_heredoc_content,
    parse_dockerfile_ast,
)

from agentenv_plugins.builder.expansion import Expansion, Lexer
from agentenv_plugins.builder.recipe import check_variables, literal_word

Line = DockerfileInstruction

_ONBUILD = re.compile(r"\s*ONBUILD\s*", re.IGNORECASE)
_TRIGGER_WITH_HEREDOCS = re.compile(r"\s*ONBUILD\s+(RUN|COPY|ADD)\b", re.IGNORECASE)


def parse(text: str) -> DockerfileAst:
    """An ONBUILD gets its trigger as its one argument.

    The library sees no heredoc after ONBUILD, so such a line is first parsed without that word.
    """
    lines = dict(enumerate(text.split("\n"), 1))

    def parsed(bare: Collection[int]) -> DockerfileAst:
        return parse_dockerfile_ast("\n".join(_ONBUILD.sub("", t, 1) if n in bare else t for n, t in lines.items()))

    candidates = {number for number, line in lines.items() if _TRIGGER_WITH_HEREDOCS.match(line)}
    tree = parsed(candidates)
    if (triggers := candidates & {line.start_line for line in tree.instructions}) != candidates:
        tree = parsed(triggers)  # the others were within a heredoc or a continued line
    for line in tree.instructions:
        if line.start_line in triggers:
            line.name, line.flags, line.args = "ONBUILD", [], [with_heredocs(line.original, line.heredocs)]
        elif line.name == "ONBUILD":
            line.args = [trigger] if (trigger := _ONBUILD.sub("", line.original, 1)) else []
    return tree


def with_heredocs(start: str, heredocs: Sequence[DockerfileHeredoc]) -> str:
    return "\n".join([start, *(doc.content + doc.name for doc in heredocs)])


def content_of(doc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(doc.content) if doc.chomp else doc.content


class Flags:
    """Those of one instruction."""

    def __init__(
        self, line: Line, *, single: Sequence[str] = (), switches: Sequence[str] = (), repeated: Sequence[str] = ()
    ) -> None:
        self._values: dict[str, list[str]] = {}
        known = *single, *switches, *repeated
        for name, equals, value in (flag.removeprefix("--").partition("=") for flag in line.flags):
            if name not in known:
                others = f"; it takes {', '.join(f'--{each}' for each in sorted(known))}" if known else ""
                raise ValueError(f"{line.name} --{name[:64]} is not supported{others}")
            if name in self._values and name not in repeated:
                raise ValueError(f"--{name} is given twice")
            if name in switches and (value := value.lower() if equals else "true") not in ("true", "false"):
                raise ValueError(f"--{name} is true or false, not {value[:64]!r}")
            if name not in switches and not equals:
                raise ValueError(f"write --{name}=VALUE")
            self._values.setdefault(name, []).append(value)

    def text(self, name: str) -> str:
        return self._values.get(name, [""])[0]

    def is_on(self, name: str, *, default: bool = False) -> bool:
        return self.text(name) == "true" if name in self._values else default

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])


@dataclass
class Scope:
    """The variables at some point of a Dockerfile. Of an ARG and an ENV of one name, the later counts."""

    escape: str
    expansion: Expansion
    """One for the whole file."""
    variables: dict[str, str] = field(default_factory=dict)

    def update(self, variables: dict[str, str]) -> None:
        check_variables(variables)
        self.variables |= variables

    def expand(self, word: str) -> str:
        return self._lexer().process_word(word)

    def expand_to_words(self, word: str) -> list[str]:
        return self._lexer().process_words(word)

    def expand_heredoc(self, doc: DockerfileHeredoc) -> str:
        """Whatever the file's escape character is."""
        lexer = self.expansion.lexer("\\", self.variables, keep_quotes=True)
        return lexer.process_word(content_of(doc)) if doc.expand else content_of(doc)

    def pairs(self, line: Line) -> dict[str, str]:
        """Of an ENV or a LABEL. None of them sees the others."""
        if "" in line.args[::3]:
            raise ValueError(f"{line.name} needs a name before each =")
        return {
            self.expand(name): self.expand(text) for name, text in zip(line.args[::3], line.args[1::3], strict=True)
        }

    def literal(self, text: str) -> str:
        return literal_word(text, self.escape)

    def _lexer(self) -> Lexer:
        return self.expansion.lexer(self.escape, self.variables)
