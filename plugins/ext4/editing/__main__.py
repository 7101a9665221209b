"""The editor: a confined process for one job, so that a hostile filesystem can harm neither the host nor the agent.

A file comes on standard input, and goes to standard output, as entries do. An error is reported as the reader does.
"""

import json
import os
import sys

from agentenv_host.plugin.errors import host_failure
from agentenv_plugins.ext4 import confinement
from agentenv_plugins.ext4.editing import files
from agentenv_plugins.ext4.editing.job import Job
from agentenv_plugins.ext4.reading.output import reporting


def _confine_and_perform() -> None:
    job: Job = json.loads(sys.argv[1])
    with host_failure("confine the editor"):
        fd = os.open(job["disk"], os.O_RDWR)
        confinement.confine([fd], job["memory_bytes"], job["processor_s"])
        confinement.forbid_new_tasks()
        confinement.signal_before_the_kill()
    with host_failure("edit a disk"):
        files.perform(job, fd, sys.stdin.buffer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    os._exit(reporting(_confine_and_perform))
