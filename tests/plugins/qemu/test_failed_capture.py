"""A failed capture can leave as much as the guest's RAM on a tmpfs, and freeing that takes long."""

import io
from types import SimpleNamespace

import pytest

from agentenv_plugins.qemu import vmm
from tests.plugins.blocking import is_on_the_loop


class _Pages(io.BytesIO):
    closed_on_the_loop = None

    def close(self):
        self.closed_on_the_loop = is_on_the_loop()


async def test_its_pages_are_freed_off_the_event_loop(monkeypatch):
    async def execute(command, arguments):
        return "(ram) is 0x1000"

    def run_out_of_space(*arguments):
        raise OSError("no space")

    monkeypatch.setattr(vmm, "copy_changed_pages", run_out_of_space)
    pages = _Pages()
    jail = SimpleNamespace(pid=0, take_bytes=lambda name: b"", scratch_file=lambda: pages)
    vm = vmm._QemuVm(jail, SimpleNamespace(memory_mib=1), SimpleNamespace(execute=execute))
    with pytest.raises(OSError, match="no space"):
        await vm.capture(previous_lost=False)
    assert pages.closed_on_the_loop is False
