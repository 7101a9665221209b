"""Replaces the variables in words, up to a limit, since a few short lines can multiply a value. No I/O."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The library's lexer neither counts what it makes nor limits what its patterns cost, and has no public way to add that.
from e2b_dockerfile_utils.lexer import _Scanner, _ShellWord

from agentenv_plugins.builder.patterns import MAX_PATTERN_CHARACTERS

MAX_EXPANDED_CHARACTERS = 4 << 20
MAX_COMPARISONS = 1 << 27

_WITH_PATTERN = re.compile(r"\$\{(\d+|[@*#?$!-]|(?!\d)\w*)(//?|#|%)")
_ESCAPED = "\\*", "\\?", "\\\\", "\\}", "\\/"


class TooLongError(Exception):
    """Not a ValueError, which the lexer would reword."""


class Expansion:
    """Counts the work of all its lexers. Past a limit they raise TooLongError."""

    def __init__(self) -> None:
        self._characters = 0
        self._comparisons = 0

    def lexer(self, escape: str, *variables: dict[str, str], keep_quotes: bool = False) -> "Lexer":
        """A name has its value from the first of `variables` that has it."""
        return Lexer(self, escape, ChainMap(*variables), keep_quotes)

    def counted(self, value: str) -> str:
        self._characters += len(value)
        if self._characters > MAX_EXPANDED_CHARACTERS:
            raise TooLongError(f"the variables expand to more than {MAX_EXPANDED_CHARACTERS} characters in all")
        return value

    def count_comparisons(self, count: int) -> None:
        self._comparisons += count
        if self._comparisons > MAX_COMPARISONS:
            raise TooLongError("the variables are too long for the patterns that are applied to them")


@dataclass(frozen=True)
class Lexer:
    expansion: Expansion
    escape: str
    variables: Mapping[str, str]
    keep_quotes: bool

    def process_word(self, word: str) -> str:
        return self._process(word)[0]

    def process_words(self, word: str) -> list[str]:
        return self._process(word)[1]

    def _process(self, word: str) -> tuple[str, list[str]]:
        try:
            return _Word(word, self).process_stop_on(None, False)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"failed to process {word[:200]!r}: {str(error)[:500]}") from None


class _Word(_ShellWord):
    def __init__(self, text: str, lexer: Lexer) -> None:
        super().__init__(_Scanner(text), lexer.escape, False, False, lexer.keep_quotes, lexer.variables, False)
        self._expansion = lexer.expansion

    def _process_dollar(self) -> str:
        if not (found := _WITH_PATTERN.match(self._scanner._chars, self._scanner._pos)):
            return self._expansion.counted(super()._process_dollar())
        self._scanner._pos = found.end()
        value, operator = self._expansion.counted(self._env.get(found[1], "")), found[2]
        return self._replaced(value, operator) if operator[0] == "/" else self._trimmed(value, operator)

    def _replaced(self, value: str, operator: str) -> str:
        tokens, replacement = _tokens(self.process_stop_on("/", True)[0]), self.process_stop_on("}", True)[0]
        self._expansion.count_comparisons(len(tokens) * len(value) * (len(value) if "*" in tokens else 1))
        count = 0 if operator == "//" else 1
        return _regex(tokens, longest=True).sub(lambda _: self._expansion.counted(replacement), value, count)

    def _trimmed(self, value: str, operator: str) -> str:
        """A suffix is a prefix of the reversed value."""
        pattern, direction = self.process_stop_on("}", True)[0], 1 if operator == "#" else -1
        tokens = _tokens(pattern.removeprefix(operator))[::direction]
        self._expansion.count_comparisons(len(tokens) * len(value))
        found = _regex(tokens, longest=pattern.startswith(operator)).match(value[::direction])
        return value[::direction][found.end() if found else 0 :][::direction]


def _tokens(pattern: str) -> list[str]:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise TooLongError(f"a pattern may have at most {MAX_PATTERN_CHARACTERS} characters")
    tokens = re.findall(r"(?s)\\.?|.", pattern)
    for token in (token for token in tokens if token[0] == "\\" and token not in _ESCAPED):
        raise ValueError(f"a pattern cannot have the escape {token}")
    return tokens


def _regex(tokens: Sequence[str], *, longest: bool) -> re.Pattern[str]:
    """What is between two stars takes the first place that fits, and keeps it, so that nothing is tried twice."""
    pieces = [""]
    for token in tokens:
        if token == "*":
            pieces.append("")
        else:
            pieces[-1] += "." if token == "?" else re.escape(token[-1])
    last = f".*{'' if longest else '?'}{pieces[-1]}" if pieces[1:] else ""
    return re.compile(pieces[0] + "".join(f"(?>.*?{piece})" for piece in pieces[1:-1]) + last)
