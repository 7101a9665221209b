import asyncio
import os
import time
from types import SimpleNamespace

from envd import processes
from envd.accounts import Account
from envd.process_tree import Session
from envd.processes import EXIT_KEPT_S, Command, ProcessTable
from envd.spawn import Launch


class OnePidReaper:
    """The real one would take over every child of the test runner."""

    def watch(self, pid, on_exit):
        asyncio.get_running_loop().call_soon(on_exit, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


async def test_an_exit_is_remembered_for_a_while_and_then_forgotten(monkeypatch):
    table = ProcessTable(OnePidReaper(), Session)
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


async def test_the_oldest_exits_are_forgotten_when_too_much_output_is_unread(monkeypatch):
    monkeypatch.setattr(processes, "MAX_UNREAD_BYTES", 2500)
    table, started = ProcessTable(OnePidReaper(), Session), []
    for _ in range(3):
        started.append(
            table.start(
                Command("printf", ["%1000s"], {}, cwd=None, tag=None, stdin=False, timeout_s=None),
                Launch(["printf", "%1000s"], {}, "/", Account("root", 0, 0, (0,), "/")),
            )
        )
        await started[-1].exited.wait()
    assert table.ended() == [started[2], started[1]]
