"""The folder that a Dockerfile copies from. Each COPY becomes a tar, known by the hash of what is in it."""

import glob
import hashlib
import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from e2b_dockerfile_utils import PatternMatcher

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.text import read_text

_INLINE = ".agentenv-inline"

_Members = Mapping[str, Path | bytes]


class BuildContext:
    def __init__(self, root: Path, dockerfile: Path) -> None:
        self._root = root.resolve()
        self._selections: dict[str, _Members] = {}
        candidates = dockerfile.with_name(f"{dockerfile.name}.dockerignore"), root / ".dockerignore"
        rules = next((path for path in candidates if path.exists()), None)
        try:
            self._ignored = PatternMatcher(read_text(rules).splitlines() if rules else [])
        except ValueError as error:
            raise InvalidError(f"{rules}: {error}") from None

    def select(self, patterns: Sequence[str], inline: Mapping[str, bytes]) -> tuple[str, list[str]]:
        """The hash, and a pattern for each thing to copy out of the tar. Raises ValueError."""
        members: dict[str, Path | bytes] = {f"{_INLINE}/{name}": content for name, content in inline.items()}
        names = list(members)
        for pattern in patterns:
            relative = posixpath.normpath(f"/{pattern}").lstrip("/") or "."  # as in Docker, .. stops at the top
            found = {
                name: dict(self._tree(name)) for name in glob.glob(relative, root_dir=self._root, include_hidden=True)
            }
            names += sorted(name for name, tree in found.items() if tree)
            if not (any(found.values()) or glob.has_magic(pattern)):
                raise ValueError(f"{pattern!r} is not in {self._root}, or .dockerignore leaves it out")
            for tree in found.values():
                members |= tree
        if not names:
            raise ValueError(f"nothing in {self._root} matches {' '.join(patterns)!r}")
        digest = hashlib.sha256()
        for name, source in sorted(members.items()):
            digest.update(repr((name, _fingerprint(source))).encode())
        self._selections[digest.hexdigest()] = members
        return digest.hexdigest(), [glob.escape(name) for name in names]

    def write_tar(self, selection: str, output: IO[bytes]) -> None:
        with tarfile.open(fileobj=output, mode="w") as archive:
            for name, source in sorted(self._selections[selection].items()):
                if isinstance(source, Path):
                    archive.add(source, name, recursive=False)
                else:
                    header = tarfile.TarInfo(name)
                    header.size = len(source)
                    archive.addfile(header, io.BytesIO(source))

    def _tree(self, name: str) -> Iterator[tuple[str, Path]]:
        """A link that is named is followed, within the context. Those below it are copied as links."""
        top = Path(os.path.realpath(self._root / name))
        if not (top.is_relative_to(self._root) and top.exists()):
            raise ValueError(f"{name!r} is a link that leads nowhere, or out of {self._root}")
        pending = [(name, top)]
        for name, path in pending:
            ignored = name != "." and self._ignored.matches(name)
            if not ignored:
                yield name, path
            if stat.S_ISDIR(path.lstat().st_mode) and (not ignored or self._ignored.may_match_under(name)):
                pending.extend((posixpath.normpath(f"{name}/{child.name}"), child) for child in path.iterdir())


def _fingerprint(source: Path | bytes) -> object:
    """As in Docker, a file's time does not count."""
    if isinstance(source, bytes):
        return source
    mode = source.lstat().st_mode
    if not stat.S_ISREG(mode):
        return mode, stat.S_ISLNK(mode) and os.readlink(source)
    with source.open("rb") as file:
        return mode, hashlib.file_digest(file, "sha256").digest()
