"""The commands that are running, and those that ended a moment ago."""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from . import terminal
from .errors import Code, RequestError
from .output import Output
from .pipes import InputPipe, OutputPipe
from .process_tree import ProcessTree
from .reaper import Reaper
from .spawn import Child, Launch, spawn_on_terminal, spawn_piped
from .terminal import TerminalSize

EXIT_KEPT_S = 30
MAX_EXITS_KEPT = 1024
MAX_UNREAD_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Command:
    """What the client asked for."""

    cmd: str
    args: list[str]
    envs: dict[str, str]
    cwd: str | None
    tag: str | None
    stdin: bool
    timeout_s: float | None
    terminal: TerminalSize | None = None


class Process:
    """A command lives independently of its clients: only a signal or its timeout ends it early."""

    def __init__(self, command: Command, child: Child, tree: ProcessTree) -> None:
        self.command = command
        self.pid = child.pid
        self.returncode: int | None = None  # The exit code, or the signal negated.
        self.timed_out = False
        self.out_of_memory = False  # It failed, and the OOM killer had been at work.
        self._was_signalled = False
        self.exited = asyncio.Event()
        self.stdin = InputPipe(child.stdin)
        self.output = Output(self._set_flowing)
        self._pipes = [OutputPipe(fd, partial(self.output.append, channel)) for channel, fd in child.outputs.items()]
        self._terminal = child.terminal
        self._tree = tree
        self._deadline: asyncio.TimerHandle | None = None
        if command.timeout_s is not None:
            self._deadline = asyncio.get_running_loop().call_later(command.timeout_s, self._time_out)

    def send_signal(self, number: signal.Signals) -> None:
        self._was_signalled = True
        self._tree.send_signal(self.pid, number)

    def resize(self, size: TerminalSize) -> None:
        if self._terminal is None:
            raise RequestError(Code.FAILED_PRECONDITION, "the command has no terminal")
        terminal.resize(self._terminal, size)

    def on_exit(self, returncode: int) -> None:
        self.returncode = returncode
        self.out_of_memory = returncode != 0 and not self._was_signalled and self._tree.saw_oom_kill()
        if self._deadline is not None:
            self._deadline.cancel()
        self.stdin.close_now()
        for pipe in self._pipes:
            pipe.finish()
        if self._terminal is not None:
            os.close(self._terminal)
        self.output.close()
        self.exited.set()
        self._tree.release()

    def _set_flowing(self, flowing: bool) -> None:
        for pipe in self._pipes:
            pipe.set_flowing(flowing)

    def _time_out(self) -> None:
        self.timed_out = True
        self.send_signal(signal.SIGKILL)


@dataclass(frozen=True, slots=True)
class Exit:
    process: Process
    kept_until: float
    unread_bytes: int


class ProcessTable:
    def __init__(self, reaper: Reaper, new_tree: Callable[[], ProcessTree]) -> None:
        self._reaper = reaper
        self._new_tree = new_tree
        self._running: dict[int, Process] = {}
        self._ended: deque[Exit] = deque()
        self._unread_bytes = 0

    def start(self, command: Command, launch: Launch) -> Process:
        self._forget_old_exits()
        tree = self._new_tree()
        with ExitStack() as undo:
            undo.callback(tree.release)
            if command.terminal is None:
                child = spawn_piped(launch, tree, command.stdin)
            else:
                child = spawn_on_terminal(launch, tree, command.terminal)
            undo.pop_all()
        process = Process(command, child, tree)
        self._running[process.pid] = process
        self._reaper.watch(process.pid, partial(self._on_exit, process))
        return process

    def running(self) -> list[Process]:
        return list(self._running.values())

    def ended(self) -> list[Process]:
        """Latest first."""
        self._forget_old_exits()
        return [ended.process for ended in reversed(self._ended)]

    def _on_exit(self, process: Process, returncode: int) -> None:
        del self._running[process.pid]
        process.on_exit(returncode)
        self._ended.append(Exit(process, time.monotonic() + EXIT_KEPT_S, process.output.unclaimed_bytes))
        self._unread_bytes += self._ended[-1].unread_bytes
        self._forget_old_exits()

    def _forget_old_exits(self) -> None:
        # On use rather than by timer, so that an idle guest stays asleep.
        now = time.monotonic()
        while self._ended and (
            self._ended[0].kept_until <= now
            or len(self._ended) > MAX_EXITS_KEPT
            or self._unread_bytes > MAX_UNREAD_BYTES
        ):
            self._unread_bytes -= self._ended.popleft().unread_bytes
