"""A failed capture can leave as much as the guest's RAM on a tmpfs, and freeing that takes long."""

import pytest

from agentenv_host.plugin.errors import HostError
from agentenv_plugins.firecracker import api
from agentenv_plugins.firecracker.vmm import _FirecrackerVm
from tests.plugins.blocking import is_on_the_loop


class _Jail:
    def __init__(self, *files):
        self.files, self.freed_on_the_loop = set(files), []

    def discard(self, name):
        if name in self.files:
            self.files.remove(name)
            self.freed_on_the_loop.append(is_on_the_loop())


async def test_its_pages_and_those_of_an_earlier_one_are_freed_off_the_event_loop(monkeypatch):
    async def run_out_of_space(jail, method, path, body):
        jail.files.add("pages")
        raise HostError("no space")

    monkeypatch.setattr(api, "call", run_out_of_space)
    jail = _Jail("pages")
    with pytest.raises(HostError, match="no space"):
        await _FirecrackerVm(jail, diffs=True).capture(previous_lost=True)
    assert jail.freed_on_the_loop == [False, False]
