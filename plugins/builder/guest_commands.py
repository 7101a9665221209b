"""Runs commands in a build's VM: its steps, and a template's start and ready commands."""

import asyncio
from collections import deque
from collections.abc import Callable

from agentenv_host.plugin.builder import BuildVm
from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.errors import GuestError, WorkloadError
from agentenv_host.plugin.manifest import Startup
from agentenv_plugins.builder.masking import HEAD_BYTES, Mask

READY_INTERVAL_S = 0.5
MAX_LINE_BYTES = 2000
LINES_IN_AN_ERROR = 5
_NO_MASK = Mask()


def login_shell(script: str) -> tuple[str, ...]:
    """As the SDKs run a command."""
    return "/bin/bash", "-l", "-c", script


async def status_of(vm: BuildVm, command: Command, say: Callable[[str], None], mask: Mask = _NO_MASK) -> int:
    """`say` gets each line of its output, with stars for any line of a secret."""
    pending, owed = b"", 0

    def show(line: bytes, end: int) -> int:
        shown, still_owed = mask.apply(line, end, owed)
        say(shown[:MAX_LINE_BYTES].decode(errors="replace"))
        return still_owed

    def split(output: bytes) -> None:
        nonlocal pending, owed
        *lines, pending = (pending + output).split(b"\n")
        for line in lines:
            show(line, len(line))
            owed = 0
        if (cut := len(pending) - HEAD_BYTES) > MAX_LINE_BYTES:  # the rest may be the start of a secret
            owed, pending = show(pending, cut), pending[cut:]

    status = await vm.execute(command, split)
    split(b"\n" if pending else b"")
    return status


async def run(vm: BuildVm, command: Command, say: Callable[[str], None], *, name: str, mask: Mask = _NO_MASK) -> None:
    """Raises WorkloadError if it fails, and GuestError if its guest does."""
    last_lines = deque[str](maxlen=LINES_IN_AN_ERROR)

    def note(line: str) -> None:
        last_lines.append(line[:300])
        say(line)

    failed = f"failed to run command {name[:500]!r}: command failed"
    try:
        status = await status_of(vm, command, note, mask)
    except GuestError as error:
        raise GuestError(f"{failed}: {error.message}") from error
    if status:
        last_words = f", after {' / '.join(last_lines)!r}" if last_lines else ""
        raise WorkloadError(f"{failed}: exit status {status}{last_words}")


async def start_up(vm: BuildVm, startup: Startup, user: str, say: Callable[[str], None], timeout_s: float) -> None:
    """The start command is left running. It may also end, as long as it does not fail."""
    start = Command(login_shell(startup.start or "true"), user)
    starting = asyncio.create_task(run(vm, start, say, name=startup.start or ""))
    try:
        async with asyncio.timeout(timeout_s):
            await asyncio.wait([starting], timeout=READY_INTERVAL_S)
            while not (starting.done() and starting.exception()):
                if await status_of(vm, Command(login_shell(startup.ready or "true"), user), lambda _: None) == 0:
                    break
                await asyncio.sleep(READY_INTERVAL_S)
        if starting.done():
            starting.result()
    except TimeoutError:
        message = f"the ready command {startup.ready!r} did not succeed within {timeout_s:g} s"
        raise GuestError(message, hint="see templates.ready_timeout_s") from None
    finally:
        starting.cancel()
