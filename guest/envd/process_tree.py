"""A command together with everything that it starts."""

import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Protocol

MAX_KILL_SWEEPS = 16


class ProcessTree(Protocol):
    def planting(self) -> AbstractContextManager[None]:
        """Whatever is spawned inside this block belongs to the tree."""

    def send_signal(self, leader: int, number: signal.Signals) -> None: ...

    def saw_oom_kill(self) -> bool:
        """Whether the OOM killer has ended a process of any command since this tree was made."""

    def release(self) -> None:
        """Stop tracking the tree. Its remaining members run on."""


class Session:
    """Tracks the tree by its session, where envd may not use cgroups. A child that calls setsid escapes."""

    def planting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def send_signal(self, leader: int, number: signal.Signals) -> None:
        # By group, since the kernel lets no fork slip past a group's signal. A process can still found a new
        # group during a sweep, so a kill sweeps again.
        signalled: set[int] = set()
        for _ in range(MAX_KILL_SWEEPS if number == signal.SIGKILL else 1):
            groups = {leader, *_groups_in(leader)} - signalled
            if not groups:
                return
            for group in groups:
                with suppress(ProcessLookupError):
                    os.killpg(group, number)
            signalled |= groups

    def saw_oom_kill(self) -> bool:
        return False

    def release(self) -> None:
        pass


def _groups_in(session: int) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == session:
                yield os.getpgid(pid)
