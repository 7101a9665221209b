"""The VMM of the first sandbox that a test starts."""

from contextlib import contextmanager


def vmm_pid(host):
    return int(host.sh('pgrep -u "$(stat -c %u "$1/jails/0/work")"', host.runtime))


@contextmanager
def vmm_held_up(host):
    """A capture that begins in the block cannot end in it."""
    pid = vmm_pid(host)
    host.sh('kill -STOP "$1"', pid)
    try:
        yield
    finally:
        host.sh('kill -CONT "$1"', pid)
