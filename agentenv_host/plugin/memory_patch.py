"""A memory patch: the pages in which a snapshot differs from an earlier one, whose image the VMM maps in its place."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agentenv_host.plugin import linux


class FileMapping(NamedTuple):
    offset: int
    length: int
    address: int


@dataclass(frozen=True)
class MemoryPatch:
    ranges: Sequence[range]
    """Of the memory image, in bytes and in rising order."""
    data: bytes | bytearray
    """Their contents, one after another."""

    def write(self, pid: int, mappings: Sequence[FileMapping]) -> None:
        """Into a process that maps the whole image privately, and is not using it. This blocks."""
        linux.write_process_memory(pid, list(self._addresses(mappings)), self.data)

    def _addresses(self, mappings: Sequence[FileMapping]) -> Iterator[range]:
        for offset, length, address in sorted(mappings):
            for each in self.ranges:
                if (start := max(each.start - offset, 0)) < (stop := min(each.stop - offset, length)):
                    yield range(address + start, address + stop)


def mappings_of(pid: int, path: str) -> list[FileMapping]:
    """Of the file whose path ends like this."""
    pattern = rb"(?m)^(\w+)-(\w+) \S+ (\w+) .*%b(?: \(deleted\))?$" % re.escape(path.encode())
    lines = ([int(field, 16) for field in line] for line in re.findall(pattern, Path(f"/proc/{pid}/maps").read_bytes()))
    return [FileMapping(offset, end - start, start) for start, end, offset in lines]
