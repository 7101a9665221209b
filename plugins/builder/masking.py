"""Hides secrets in a build's output, in a time that does not depend on how many or how long they are. No I/O."""

from collections import defaultdict
from collections.abc import Iterable

MIN_SECRET_BYTES = 4
"""A shorter line of a secret, such as a brace, is not hidden."""
HEAD_BYTES = 32
"""A line of a secret is known by this much of its start."""


class Mask:
    def __init__(self, secrets: Iterable[bytes] = ()) -> None:
        self._lengths = defaultdict[bytes, int](int)
        """Of the longest line with each head."""
        self._head_sizes = defaultdict[bytes, set[int]](set)
        """By the heads' first bytes."""
        for line in (line.strip() for secret in secrets for line in secret.splitlines()):
            if len(head := line[:HEAD_BYTES]) >= MIN_SECRET_BYTES:
                self._lengths[head] = max(self._lengths[head], len(line))
                self._head_sizes[head[:MIN_SECRET_BYTES]].add(len(head))

    def apply(self, line: bytes, end: int, owed: int) -> tuple[bytes, int]:
        """Returns `line[:end]` with stars for secrets, and how many bytes after `end` belong to one.

        So a line may come in parts: `owed` is that count from the part before.
        """
        shown, hidden_until = [], owed
        for start in range(end if self._lengths else 0):
            for size in self._head_sizes.get(line[start : start + MIN_SECRET_BYTES], ()):
                if length := self._lengths.get(line[start : start + size]):
                    if start >= hidden_until:
                        shown += [line[hidden_until:start], b"****"]
                    hidden_until = max(hidden_until, start + length)
        return b"".join([*shown, line[hidden_until:end]]), max(hidden_until - end, 0)
