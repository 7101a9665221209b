"""Lists a host's files while the agent deletes some in the background, which would make `find` or `du` fail."""

import json
import stat
from pathlib import Path
from typing import NamedTuple

_SCRIPT = Path(__file__).with_name("files_on_host.py").read_text()


class Status(NamedTuple):
    mode: int
    size: int
    allocated: int


def files_below(host, *folders):
    listing = json.loads(host.run("python3", "-IS", "-c", _SCRIPT, *folders))
    return {Path(path): Status(*status) for path, status in listing.items()}


def allocated_bytes(host, *folders):
    return sum(status.allocated for status in files_below(host, *folders).values())


def sealed_layers(host):
    """The size of each, by its path."""
    files = files_below(host, host.home / "layers")
    return {path: status.size for path, status in files.items() if stat.S_IMODE(status.mode) == 0o400}
