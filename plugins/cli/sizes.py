"""Sizes in bytes, as the commands print them."""

from collections.abc import Mapping
from typing import Any

HOLDING_COLUMNS = ["DISK", "MEMORY", "FREEABLE"]


def short_size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "-"
    return f"{size_bytes / (1 << 30):.1f} GiB" if size_bytes >= 1 << 30 else f"{size_bytes / (1 << 20):.1f} MiB"


def holding_cells(holder: Mapping[str, Any]) -> list[str]:
    """What a snapshot or a sandbox holds of the host's disk."""
    return [short_size(holder[f"{column.lower()}Bytes"]) for column in HOLDING_COLUMNS]
