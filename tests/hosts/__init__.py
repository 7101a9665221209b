"""Real hosts for the VM tests and the benchmarks: this machine, or an emulated one with the production stack."""

from contextlib import contextmanager

from tests.hosts.lab import lab
from tests.hosts.local import can_run_production, local_host

STACKS = ("portable", "production")


@contextmanager
def open_host(stack, folder, *, small_disk=True):
    """A host that has been set up and has a running agent. `folder` is for its files."""
    if stack == "production" and not can_run_production():
        opening = lab(folder)
    else:
        opening = local_host(folder, production=stack == "production", small_disk=small_disk)
    with opening as host:
        yield host
