"""Starting a program as a user, in a session of its own, on pipes or on a terminal."""

import errno
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from . import terminal
from .accounts import Account
from .errors import Code, InvalidRequest, RequestError
from .process_tree import ProcessTree
from .terminal import TerminalSize
from .worker import has_threads

_SHORTAGES = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC}


@dataclass(frozen=True, slots=True)
class Launch:
    argv: list[str]
    environment: dict[str, str]
    cwd: str
    account: Account


@dataclass(frozen=True, slots=True)
class Child:
    """A started program, and envd's descriptors for it, which the caller must close."""

    pid: int
    stdin: int | None
    outputs: dict[bytes, int]  # By channel.
    terminal: int | None = None  # The program's end. While it is open, the other end cannot hang up.


def spawn_piped(launch: Launch, tree: ProcessTree, with_stdin: bool) -> Child:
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
            with tree.planting():
                pid = _spawn(launch, child_stdin, child_stdout, child_stderr)
        except OSError as error:
            raise _explain(error, launch) from error
        ours.pop_all()
        return Child(pid, stdin, {b"stdout": stdout, b"stderr": stderr})


def spawn_on_terminal(launch: Launch, tree: ProcessTree, size: TerminalSize) -> Child:
    with ExitStack() as undo:
        try:
            screen, device = os.openpty()
            undo.callback(os.close, screen)
            undo.callback(os.close, device)
            os.set_blocking(screen, False)
            keyboard = os.dup(screen)
            undo.callback(os.close, keyboard)
            os.fchown(device, launch.account.uid, -1)
            terminal.set_up(device, size)
            with tree.planting():
                pid = _spawn(launch, device, device, device, before_exec=terminal.take_control)
        except OSError as error:
            raise _explain(error, launch) from error
        undo.pop_all()
        return Child(pid, keyboard, {b"pty": screen}, device)


def _spawn(launch: Launch, stdin: int, stdout: int, stderr: int, before_exec: Callable[[], None] | None = None) -> int:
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
        preexec_fn=before_exec,
    )
    if account.uid == os.geteuid() != 0:
        # An unprivileged envd has only its own identity to give.
        child = popen()
    elif not has_threads():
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
