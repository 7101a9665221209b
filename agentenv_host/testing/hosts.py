"""A throw-away host for the provider under test."""

import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.jailer import Jailer
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.provider import Provider
from agentenv_host.plugin.runtime import mount_runtime, runtime_of, tag_of, unmount_runtime_if_unused
from agentenv_host.plugin.supervisor import Supervisor

TIMEOUT_SCALE = float(os.environ.get("AGENTENV_TIMEOUT_SCALE", "1"))

ProviderT = TypeVar("ProviderT", bound=Provider)


def new_host(home: Path, supervisor: Supervisor, settings: Sequence[Settings]) -> Host:
    """Any other table of an installed plugin has its defaults. The machine's own configuration is not read."""
    tables = {given.table: given for given in settings}
    for model in PluginManager().settings():
        with suppress(ValidationError):  # it has a key without a default, so whoever needs it must give it
            tables.setdefault(model.table, model())
    return Host(home, runtime_of(home), tag_of(home), TIMEOUT_SCALE, supervisor, tables)


def jailer_of(host: Host) -> Jailer:
    """The built-in one."""
    return next(offer for offer in PluginManager().jailer(host) if offer.name == "chroot")


@contextmanager
def mounted(host: Host) -> Iterator[None]:
    mount_runtime(host.home)
    try:
        yield
    finally:
        unmount_runtime_if_unused(host.home)
    if host.runtime.exists():
        raise AssertionError(f"something is still mounted or open in {host.runtime}, though no VM is left")


@asynccontextmanager
async def running(provider: ProviderT) -> AsyncIterator[ProviderT]:
    """As the agent would run it. A host that cannot is a failure, and never a reason to skip."""
    await provider.set_up(print)
    for check in provider.checks():
        if not (check.met or check.optional):
            raise AssertionError(f"{provider.name} needs {check.need} ({check.fix})")
    await provider.start()
    try:
        yield provider
    finally:
        await provider.stop()
