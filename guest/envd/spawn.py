"""Starting a program as a user, in a session of its own, and signalling that session."""

import errno
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from .accounts import Account
from .errors import Code, InvalidRequest, RequestError

MAX_KILL_SWEEPS = 16

_SHORTAGES = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE}


@dataclass(frozen=True, slots=True)
class Launch:
    argv: list[str]
    environment: dict[str, str]
    cwd: str
    account: Account


@dataclass(frozen=True, slots=True)
class Child:
    """A started program, and envd's non-blocking ends of its pipes, which the caller must close."""

    pid: int
    stdin: int | None
    stdout: int
    stderr: int


def spawn_piped(launch: Launch, with_stdin: bool) -> Child:
    with ExitStack() as ours, ExitStack() as theirs:

        def pipe(child_reads: bool) -> tuple[int, int]:
            reading, writing = os.pipe()
            our_end, their_end = (writing, reading) if child_reads else (reading, writing)
            ours.callback(os.close, our_end)
            theirs.callback(os.close, their_end)
            os.set_blocking(our_end, False)
            # Opening /dev/stdout reopens the pipe, which only its owner may do.
            os.fchown(their_end, launch.account.uid, -1)
            return our_end, their_end

        try:
            stdin, child_stdin = pipe(child_reads=True) if with_stdin else (None, subprocess.DEVNULL)
            stdout, child_stdout = pipe(child_reads=False)
            stderr, child_stderr = pipe(child_reads=False)
            pid = _spawn(launch, child_stdin, child_stdout, child_stderr)
        except OSError as error:
            raise _explain(error, launch) from error
        ours.pop_all()
        return Child(pid, stdin, stdout, stderr)


def signal_session(leader: int, number: signal.Signals) -> None:
    """Signal every process in the session, including those that moved to a process group of their own."""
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


def _groups_in(session: int) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == session:
                yield os.getpgid(pid)


def _spawn(launch: Launch, stdin: int, stdout: int, stderr: int) -> int:
    account = launch.account
    popen = partial(
        subprocess.Popen,
        launch.argv,
        env=launch.environment,
        cwd=launch.cwd,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    if account.uid == os.geteuid() != 0:
        # An unprivileged envd has only its own identity to give.
        child = popen()
    elif threading.active_count() == 1:
        # Asked to change user, `subprocess` gives up vfork for fork, after which each page that envd writes
        # costs a fault. So envd becomes the user for a moment, and the child inherits that.
        with _acting_as(account):
            child = popen()
    else:
        # A change of identity applies to all threads, and waits for any that is blocked on a disk.
        child = popen(user=account.uid, group=account.gid, extra_groups=account.groups)
    # Waiting is the reaper's job. `subprocess` would compete for a child that it believed to be running.
    child.returncode = 0
    return child.pid


@contextmanager
def _acting_as(account: Account) -> Iterator[None]:
    """The saved ids stay root's, which is the way back. exec overwrites them, so the child has none."""
    with ExitStack() as undo:
        undo.callback(os.setgroups, os.getgroups())
        os.setgroups(account.groups)
        undo.callback(os.setresgid, *os.getresgid())
        os.setresgid(account.gid, account.gid, -1)
        undo.callback(os.setresuid, *os.getresuid())
        os.setresuid(account.uid, account.uid, -1)
        yield


def _explain(error: OSError, launch: Launch) -> RequestError:
    message = f"cannot start {launch.argv[0]!r} as user {launch.account.name!r}"
    if error.errno in _SHORTAGES:
        return RequestError(Code.RESOURCE_EXHAUSTED, f"{message}: {error.strerror}")
    if error.filename == launch.cwd:
        return InvalidRequest(f"{message}: cwd {launch.cwd!r}: {error.strerror}")
    return InvalidRequest(f"{message}: {error.strerror}")
