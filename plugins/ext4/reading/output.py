"""How the reader and the editor print their records, and report their failures."""

import binascii
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO

from agentenv_host.plugin.errors import AgentenvError, WorkloadError
from agentenv_plugins.ext4.job import OUT_OF_MEMORY


def print_records(found: Iterable[Mapping[str, object]], output: BinaryIO, most: int) -> None:
    """The steps of a patch that make nothing new do not count."""
    encoder, count = json.JSONEncoder(default=lambda data: binascii.b2a_base64(data, newline=False).decode()), 0
    for record in found:
        if (count := count + (record.get("action") not in ("write", "finish"))) > most:
            raise WorkloadError(f"the answer has over {most} paths", hint="ask for less, or raise ext4.max_paths")
        output.write(encoder.encode(record).encode() + b"\n")


def reporting(work: Callable[[], None]) -> int:
    """Returns the exit status."""
    try:
        work()
    except MemoryError:
        return OUT_OF_MEMORY
    except AgentenvError as error:
        report = {"kind": type(error).__name__, "message": error.message, "hint": error.hint}
        print(json.dumps(report), file=sys.stderr, flush=True)
        return 1
    return 0
