"""Docker's wildcards and path filters, as regular expressions that the client and the guest both apply. No I/O."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

MAX_PATTERN_CHARACTERS = 4096
MAX_GLOBSTARS_IN_NAMES = 2
"""Such as the one in a**b. Each multiplies the time of a match."""

_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.", re.DOTALL)
_RANGE = re.compile(r"\\?(.)(?:-\\?(.))?", re.DOTALL)


@dataclass(frozen=True)
class Filter:
    """For paths from the top of a folder. Each must match in full."""

    wanted: str = "(?s).*"
    searched: str = "(?s).*"
    """The folders that may hold something that is wanted."""


@dataclass(frozen=True)
class Source:
    """One source of a COPY."""

    folder: str
    """Its absolute path, up to the first name that has a wildcard."""
    wildcards: tuple[str, ...]
    """A regular expression for each name from there on."""
    filter: Filter
    kept_path: str | None
    """With --parents: the pattern that is copied with its parents, from each match."""

    @property
    def required(self) -> str:
        """What must exist, within a match."""
        return "" if self.wildcards or has_wildcards(self.kept_path or "") else self.kept_path or ""


def has_wildcards(pattern: str) -> bool:
    return bool(re.search(r"[*?[]", re.sub(r"\\.", "", pattern)))


def source_of(pattern: str, *, parents: bool = False, exclude: Sequence[str] = ()) -> Source:
    """Raises ValueError."""
    kept_path = None
    if parents:
        top, pivot, rest = pattern.partition("/./")
        pattern, kept_path = (top, _from_the_top(rest)) if pivot else ("", _from_the_top(pattern))
    names = _from_the_top(pattern).split("/")
    plain = next((count for count, name in enumerate(names) if has_wildcards(name)), len(names))
    wildcards = tuple("(?s)" + regex_of(re.sub(r"(?<!\\)\*+", "*", name)) for name in names[plain:])
    return Source("/" + "/".join(names[:plain]), wildcards, _filter(kept_path, exclude), kept_path)


def _from_the_top(path: str) -> str:
    """As in Docker, .. stops at the top."""
    return posixpath.normpath(f"/{path}").lstrip("/")


def _filter(include: str | None, exclude: Sequence[str]) -> Filter:
    """A pattern also stands for all that is under its matches. Of those in `exclude`, the last that matches counts."""
    rules = [(rule.startswith("!"), posixpath.normpath(rule.removeprefix("!"))) for rule in map(str.strip, exclude)]
    excluded = "(?!)"
    for is_exception, pattern in rules:
        excluded = (
            f"(?!{_with_contents(pattern)}){excluded}" if is_exception else f"(?:{_with_contents(pattern)}|{excluded})"
        )
    included = on_the_way = ".*"
    if include:
        included, names = _with_contents(include), include.split("/")
        on_the_way = "".join(
            f"(?:\\Z|{'/' if count else ''}{'.*' if '**' in name else regex_of(name)})"
            for count, name in enumerate(names)
        )
        on_the_way += "(?:/.*)?"
    pruned = "(?!)" if any(is_exception for is_exception, _ in rules) else excluded
    return Filter(f"(?s)(?!{excluded}){included}", f"(?s)(?!{pruned}){on_the_way}")


def _with_contents(pattern: str) -> str:
    is_suffix = re.fullmatch(r"\*\*[^/*?[\\][^*?[\\]*", pattern)  # such as **.md
    return (f".*{re.escape(pattern[2:])}" if is_suffix else regex_of(pattern)) + r"(?:/.*)?\Z"


def regex_of(pattern: str) -> str:
    """What is between two stars takes the first place that fits, and keeps it, so that nothing is tried twice."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"a pattern may have at most {MAX_PATTERN_CHARACTERS} characters")
    parts, ends_in_globstar = [[""]], False  # split at each **, and those at each *
    for token in (found[0] for found in _TOKEN.finditer(pattern)):
        if token in ("[", "\\"):
            raise ValueError(f"the pattern {pattern[:200]!r} has an unfinished {token}")
        if ends_in_globstar := token.startswith("**"):
            parts.append([""])
        elif token == "*":
            parts[-1].append("")
        else:
            parts[-1][-1] += _one_character(token)
    first, *rest = map(_joined_by_stars, parts)
    if sum(not _ends_a_folder(part) for part in [first, *rest][:-1]) > MAX_GLOBSTARS_IN_NAMES:
        raise ValueError(f"the pattern {pattern[:200]!r} has more than {MAX_GLOBSTARS_IN_NAMES} ** inside of names")
    inner = (f"(?>(?:.*?/)??{part})" if _ends_a_folder(part) else f"(?:.*/)?{part}" for part in rest[:-1])
    last = "" if not rest else ".*" if ends_in_globstar else f"(?:.*/)?{rest[-1]}"
    return first + "".join(inner) + last


def _ends_a_folder(regex: str) -> bool:
    return not regex or regex.endswith("/")


def _joined_by_stars(pieces: Sequence[str]) -> str:
    inner = "".join(f"(?>[^/]*?{piece})" for piece in pieces[1:-1])
    return pieces[0] + inner + (f"[^/]*{pieces[-1]}" if pieces[1:] else "")


def _one_character(token: str) -> str:
    if not token.startswith("["):
        return "[^/]" if token == "?" else re.escape(token[-1])
    ranges = [(low, high or low) for low, high in _RANGE.findall(token[1:-1].removeprefix("^"))]
    members = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges if low <= high)
    return f"[^/{members}]" if token[1] == "^" else f"[\\x00{members}]"
