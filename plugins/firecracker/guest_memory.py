"""Finds a guest's memory in Firecracker's process, which its API does not tell."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentenv_host.plugin.memory_patch import FileMapping, mappings_of
from agentenv_host.plugin.vmm import MEMORY_IMAGE

_ANONYMOUS = re.compile(rb"(?m)^(\w+)-(\w+) rw-p 0+ 00:00 0 *$")
_ACPI_ADDRESS, _ACPI_SIGNATURE = 0xE0000, b"RSD PTR "


@dataclass(frozen=True)
class Layout:
    regions: Sequence[range] | None
    """Their addresses, in the order of the memory image. None unless they are certain."""
    anonymous_bytes: int
    """All that the guest may have given back. Firecracker maps such pages anew, without the image behind them."""


def region_sizes(version: tuple[int, ...], memory_mib: int) -> list[int]:
    """Firecracker maps the memory between each two of the holes that it leaves for devices."""
    holes_mib = (3 << 10, 255 << 10) if version >= (1, 13) else (3328,)
    edges = [0, *(hole for hole in holes_mib if hole < memory_mib), memory_mib]
    return [end - start << 20 for start, end in itertools.pairwise(edges)]


def find(pid: int, sizes: Sequence[int]) -> Layout:
    if of_the_image := mappings_of(pid, MEMORY_IMAGE):
        return Layout(_restored(of_the_image, sizes), sum(sizes) - sum(each.length for each in of_the_image))
    maps = Path(f"/proc/{pid}/maps").read_bytes()
    regions = _booted([range(int(start, 16), int(end, 16)) for start, end in _ANONYMOUS.findall(maps)], sizes)
    return Layout(regions if regions and _begins_the_memory(pid, regions[0]) else None, sum(sizes))


def _restored(mappings: Sequence[FileMapping], sizes: Sequence[int]) -> list[range] | None:
    """Any part of a region that still maps the image says where the whole region is."""
    regions = []
    for first, last in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        shifts = {address - offset for offset, length, address in mappings if offset < last and offset + length > first}
        if len(shifts) != 1:
            return None
        regions.append(range(first + min(shifts), last + min(shifts)))
    return regions


def _booted(mappings: Sequence[range], sizes: Sequence[int]) -> list[range] | None:
    """They are known by their sizes. The kernel puts each below the one before, and joins those that touch."""
    if len(joined := [each for each in mappings if len(each) == sum(sizes)]) == 1:
        edges = [joined[0].stop - depth for depth in (0, *itertools.accumulate(sizes))]
        return [range(start, end) for end, start in itertools.pairwise(edges)]
    apart = [each for each in reversed(mappings) if len(each) in sizes]
    return apart if list(map(len, apart)) == list(sizes) else None


def _begins_the_memory(pid: int, region: range) -> bool:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(region.start + _ACPI_ADDRESS)
        return memory.read(len(_ACPI_SIGNATURE)) == _ACPI_SIGNATURE
