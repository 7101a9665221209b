"""The folder that a Dockerfile copies from. Each COPY becomes a tar, known by the hash of what is in it."""

import hashlib
import io
import os
import posixpath
import re
import stat
import tarfile
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO

from e2b_dockerfile_utils import PatternMatcher

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.text import read_text
from agentenv_plugins.builder.patterns import Filter, Source, regex_of

MAX_LINKS = 40
"""In one path, as in Linux."""
MAX_BACKTRACKING_STARS = 3
_HEADER_BYTES = 3 * tarfile.BLOCKSIZE

Tree = dict[str, Path | bytes]
"""A file or folder, under the name "", and what is in it, under names that start with a slash."""


class _IgnoreRules(PatternMatcher):
    """The library's regular expressions take exponential time in the number of stars, so ours replace the worst."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__(lines)
        for rule in self._patterns:
            if len(re.findall(r"\*\*?", pattern := "/".join(rule.dirs))) > MAX_BACKTRACKING_STARS:
                rule.match = partial(_matches, re.compile(regex_of(pattern)))


def _matches(regex: re.Pattern[str], path: str) -> bool:
    return bool(regex.fullmatch(path))


class BuildContext:
    def __init__(self, root: Path, dockerfile: Path) -> None:
        self._root = root.resolve()
        self._uploads: dict[str, Mapping[str, Path | bytes]] = {}
        candidates = dockerfile.with_name(f"{dockerfile.name}.dockerignore"), root / ".dockerignore"
        rules = next((path for path in candidates if path.exists()), None)
        try:
            self._ignored = _IgnoreRules(read_text(rules).splitlines() if rules else [])
        except ValueError as error:
            raise InvalidError(f"{rules}: {error}") from None

    def find(self, source: Source) -> list[tuple[str, Tree]]:
        """The name of each match, and all that is copied of it. Raises ValueError."""
        places = [self._resolve(source.folder)]
        for wildcard in source.wildcards:
            folders = (place for place in places if _is_folder(self._root / place))
            found = (posixpath.join(folder, name) for folder in folders for name in _listing(self._root / folder))
            places = [place for place in found if re.fullmatch(wildcard, posixpath.basename(place))]
        if source.wildcards:
            named = [(place, self._resolve(place)) for place in places if not self._is_left_out(place)]
        else:
            named = [(source.folder, places[0])]
        trees = [(posixpath.basename(name), self._tree(place, source.filter)) for name, place in named]
        if not (source.wildcards or trees[0][1]):
            raise self._missing(source.folder)
        if source.required and self._is_left_out(posixpath.join(places[0], source.required)):
            raise self._missing(posixpath.join(source.folder, source.required))
        return [(name or "context", tree) for name, tree in trees if tree]

    def add_upload(self, trees: Mapping[str, Tree]) -> str:
        """Returns the hash of a tar that has each tree at its path."""
        members = {path + name: member for path, tree in trees.items() for name, member in tree.items()}
        digest, first_names = hashlib.sha256(), dict[tuple[int, int], str]()
        for name, member in sorted(members.items()):
            digest.update(repr((name, _fingerprint(name, member, first_names))).encode())
        self._uploads[digest.hexdigest()] = members
        return digest.hexdigest()

    def tar_bytes(self, upload: str) -> int:
        """About how much `write_tar` writes."""
        members = self._uploads[upload].values()
        return sum(_HEADER_BYTES + (len(m) if isinstance(m, bytes) else m.lstat().st_size) for m in members)

    def write_tar(self, upload: str, output: IO[bytes]) -> None:
        with tarfile.open(fileobj=output, mode="w") as archive:
            for name, member in sorted(self._uploads[upload].items()):
                if isinstance(member, bytes):
                    header = tarfile.TarInfo(name)
                    header.size, header.mtime = len(member), int(time.time())
                    archive.addfile(header, io.BytesIO(member))
                elif not stat.S_ISSOCK(member.lstat().st_mode):
                    header = archive.gettarinfo(member, name)
                    header.uid = header.gid = 0
                    header.pax_headers = {f"SCHILY.xattr.{key}": value for key, value in _xattrs(member).items()}
                    with member.open("rb") if header.isreg() else io.BytesIO() as content:
                        archive.addfile(header, content)

    def _resolve(self, path: str) -> str:
        """Follows links as if the context were the root folder."""
        place, pending, links = "", path.split("/")[::-1], 0
        while pending:
            if (name := pending.pop()) == "..":
                place = posixpath.dirname(place)
            elif name not in ("", "."):
                if self._is_left_out(step := posixpath.join(place, name)) or links > MAX_LINKS:
                    raise self._missing(path, is_link=links > 0)
                if (self._root / step).is_symlink():
                    target, links = os.readlink(self._root / step), links + 1
                    pending += target.split("/")[::-1]
                    step = "" if target.startswith("/") else place
                place = step
        return place

    def _is_left_out(self, place: str) -> bool:
        if not os.path.lexists(path := self._root / place):
            return True
        return self._ignored.matches(place) and not (_is_folder(path) and self._ignored.may_match_under(place))

    def _missing(self, path: str, *, is_link: bool = False) -> ValueError:
        if is_link:
            return ValueError(f"{path.lstrip('/')!r} is a link that leads nowhere, or out of {self._root}")
        return ValueError(f"{path.lstrip('/')!r} is not in {self._root}, or .dockerignore leaves it out")

    def _tree(self, top: str, only: Filter) -> Tree:
        """Links within it stay links. A folder that is not wanted itself comes with what is wanted in it."""
        tree: Tree = {}
        for wanted in self._wanted(top, only):
            name = wanted
            while name not in tree:
                tree[name] = self._root / f"./{top}{name}"
                name = name.rpartition("/")[0]
        return tree

    def _wanted(self, top: str, only: Filter) -> Iterator[str]:
        pending = [""]
        for name in pending:
            place = (top + name).lstrip("/")
            ignored = bool(place) and self._ignored.matches(place)
            if not ignored and (not name or re.fullmatch(only.wanted, name[1:])):
                yield name
            is_searched = not name or re.fullmatch(only.searched, name[1:])
            if is_searched and _is_folder(self._root / place) and (not ignored or self._ignored.may_match_under(place)):
                pending.extend(f"{name}/{child}" for child in _listing(self._root / place))


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _listing(folder: Path) -> list[str]:
    return sorted(os.listdir(folder))


def _xattrs(path: Path) -> dict[str, str]:
    """Others, such as SELinux's labels, describe the client's machine."""
    kept = (key for key in os.listxattr(path, follow_symlinks=False) if re.match(r"user\.|security\.capability", key))
    return {key: os.fsdecode(os.getxattr(path, key, follow_symlinks=False)) for key in sorted(kept)}


def _fingerprint(name: str, member: Path | bytes, first_names: dict[tuple[int, int], str]) -> object:
    """As in Docker, a file's time does not count. `first_names` finds the hard links."""
    if isinstance(member, bytes):
        return member
    status = member.lstat()
    facts = status.st_mode, status.st_rdev, _xattrs(member)
    if not stat.S_ISREG(status.st_mode):
        return facts, stat.S_ISLNK(status.st_mode) and os.readlink(member)
    first_name = first_names.setdefault((status.st_dev, status.st_ino), name)
    with member.open("rb") as file:
        return facts, first_name, hashlib.file_digest(file, "sha256").digest()
