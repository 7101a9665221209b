"""The commands that are running, and those that ended a moment ago."""

import asyncio
import signal
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

from .output import Output
from .pipes import InputPipe, OutputPipe
from .reaper import Reaper
from .spawn import Child, Launch, signal_session, spawn_piped

EXIT_KEPT_S = 30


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


class Process:
    """A command lives independently of its clients: only a signal or its timeout ends it early."""

    def __init__(self, command: Command, child: Child) -> None:
        self.command = command
        self.pid = child.pid
        self.returncode: int | None = None  # The exit code, or the signal negated.
        self.timed_out = False
        self.stdin = InputPipe(child.stdin)
        self.output = Output(self._set_flowing)
        self._pipes = [
            OutputPipe(child.stdout, partial(self.output.append, b"stdout")),
            OutputPipe(child.stderr, partial(self.output.append, b"stderr")),
        ]
        self._deadline: asyncio.TimerHandle | None = None
        if command.timeout_s is not None:
            self._deadline = asyncio.get_running_loop().call_later(command.timeout_s, self._time_out)

    def send_signal(self, number: signal.Signals) -> None:
        signal_session(self.pid, number)

    def on_exit(self, returncode: int) -> None:
        self.returncode = returncode
        if self._deadline is not None:
            self._deadline.cancel()
        self.stdin.close_now()
        for pipe in self._pipes:
            pipe.finish()
        self.output.close()

    def _set_flowing(self, flowing: bool) -> None:
        for pipe in self._pipes:
            pipe.set_flowing(flowing)

    def _time_out(self) -> None:
        self.timed_out = True
        self.send_signal(signal.SIGKILL)


class ProcessTable:
    def __init__(self, reaper: Reaper) -> None:
        self._reaper = reaper
        self._running: dict[int, Process] = {}
        self._ended: deque[tuple[float, Process]] = deque()

    def start(self, command: Command, launch: Launch) -> Process:
        self._forget_old_exits()
        process = Process(command, spawn_piped(launch, command.stdin))
        self._running[process.pid] = process
        self._reaper.watch(process.pid, partial(self._on_exit, process))
        return process

    def running(self) -> list[Process]:
        return list(self._running.values())

    def ended(self) -> list[Process]:
        """Latest first."""
        self._forget_old_exits()
        return [process for _, process in reversed(self._ended)]

    def _on_exit(self, process: Process, returncode: int) -> None:
        del self._running[process.pid]
        self._ended.append((time.monotonic() + EXIT_KEPT_S, process))
        process.on_exit(returncode)

    def _forget_old_exits(self) -> None:
        # On use rather than by timer, so that an idle guest stays asleep.
        now = time.monotonic()
        while self._ended and self._ended[0][0] <= now:
            self._ended.popleft()
