import asyncio
import os
import time
from types import SimpleNamespace

from envd import processes
from envd.accounts import Account
from envd.processes import EXIT_KEPT_S, Command, ProcessTable
from envd.spawn import Launch


class OnePidReaper:
    """The real one would take over every child of the test runner."""

    def watch(self, pid, on_exit):
        asyncio.get_running_loop().call_soon(on_exit, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


async def test_an_exit_is_remembered_for_a_while_and_then_forgotten(monkeypatch):
    table = ProcessTable(OnePidReaper())
    member = Account("member", 4242, 4243, (4243, 4244), "/")
    process = table.start(
        Command("id", ["-G"], {}, cwd=None, tag=None, stdin=False, timeout_s=None),
        Launch(["id", "-G"], {}, "/", member),
    )
    with process.output.attach() as reader:
        assert (await process.output.read(reader)).data == b"4243 4244\n"
        assert await process.output.read(reader) is None
    assert (table.running(), table.ended()) == ([], [process])

    later = time.monotonic() + EXIT_KEPT_S
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: later))
    assert table.ended() == []
