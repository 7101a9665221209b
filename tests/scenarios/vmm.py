"""The VMM of a sandbox."""

from contextlib import contextmanager


def vmm_pid(host, sandbox):
    return host.pid_of(f"agentenv-vm-{sandbox.sandbox_id}")


@contextmanager
def vmm_held_up(host, sandbox):
    """A capture that begins in the block cannot end in it."""
    pid = vmm_pid(host, sandbox)
    host.sh('kill -STOP "$1"', pid)
    try:
        yield
    finally:
        host.sh('kill -CONT "$1"', pid)
