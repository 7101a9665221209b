"""The reader: a confined process for one job, so that a hostile filesystem can harm neither the host nor the agent.

Its standard output is a file, which gets the result. It reports an error as a line of JSON on standard error.
"""

import errno
import json
import os
import sys
from collections.abc import Sequence
from typing import BinaryIO

from agentenv_host.plugin.errors import UnreplayedError, WorkloadError, host_failure
from agentenv_plugins.ext4 import confinement
from agentenv_plugins.ext4.reading import block_index, journal, records
from agentenv_plugins.ext4.reading.comparison import Comparison
from agentenv_plugins.ext4.reading.job import Job
from agentenv_plugins.ext4.reading.output import print_records, reporting
from agentenv_plugins.ext4.reading.tree import Tree
from agentenv_plugins.ext4.reading.volume import BLOCK_BYTES, Volume


def perform(job: Job, fds: Sequence[int], output: BinaryIO) -> None:
    volumes, paths = [Volume(fd) for fd in fds[:2]], [bytes.fromhex(path) for path in job["paths"]]
    if job["task"] == "replay":
        _replay(volumes[0], output)
        return
    if any(map(journal.needs_replay, volumes)):
        raise UnreplayedError("its journal has not been replayed")
    match job["task"]:
        case "index":
            output.writelines(block_index.build(volumes[0]))
            output.write(bytes(-output.tell() % BLOCK_BYTES))
        case "read":
            ((start, end),) = job["ranges"]
            output.write(volumes[0].read(Tree(volumes[0]).regular_file(paths[0]), start, end - start))
        case "entries":
            print_records(records.entries(volumes[0], paths[0]), output, job["max_records"])
        case task:
            both = Comparison(volumes[0], volumes[1], block_index.Index(fds[2]), job["ranges"])
            found = records.patch(both, paths) if task == "patch" else records.changes(both, paths[0], paths[1:])
            print_records(found, output, job["max_records"])


def _replay(volume: Volume, output: BinaryIO) -> None:
    if journal.needs_replay(volume):
        output.truncate(volume.disk_bytes)
        for number, block in journal.Journal(volume).replayed_blocks():
            output.seek(number * BLOCK_BYTES)
            output.write(block)


def _confine_and_perform(job: Job) -> None:
    with host_failure("confine the reader"):
        fds = [os.open(disk, os.O_RDONLY) for disk in job["disks"]]
        confinement.confine(fds, job["memory_bytes"], job["processor_s"])
        confinement.forbid_new_tasks()
        confinement.signal_before_the_kill()
        confinement.limit_output(job["output_bytes"])
    with host_failure("read a disk"):
        try:
            perform(job, fds, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            hint = "ask for less, or raise ext4.max_answer_mib"
            raise WorkloadError(f"the answer takes over {job['output_bytes'] >> 20} MiB", hint=hint) from error


if __name__ == "__main__":
    os._exit(reporting(lambda: _confine_and_perform(json.load(sys.stdin.buffer))))
