"""A command in a sandbox, joined to this process's input and output."""

import base64
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

from agentenv_host.plugin.errors import AgentenvError, GuestError
from agentenv_host.plugin.text import printable
from agentenv_plugins.cli.guest import CHUNK_BYTES, Guest

_SERVICE = "/process.Process"
_STDIN = 0


def run_attached(guest: Guest, argv: Sequence[str], workdir: str | None, *, terminal: bool = False) -> int:
    """Returns its exit status. If we are interrupted, or cannot pass its output on, it is killed."""
    request: dict[str, Any] = {"process": {"cmd": argv[0], "args": argv[1:], "cwd": workdir}}
    if terminal:
        request["process"]["envs"] = {"TERM": os.environ.get("TERM", "xterm")}
        request["pty"] = _terminal_size()
    with ExitStack() as terminal_mode, ExitStack() as unless_ended:
        for message in guest.stream(f"{_SERVICE}/Start", request):
            event = message.get("event", {})
            if "start" in event:
                process = _Process(guest, event["start"]["pid"])
                unless_ended.callback(process.tell, "SendSignal", signal="SIGNAL_SIGKILL")
                if terminal:
                    terminal_mode.enter_context(_raw_terminal(lambda: process.tell("Update", pty=_terminal_size())))  # noqa: B023
                threading.Thread(target=process.feed, args=["pty" if terminal else "stdin"], daemon=True).start()
            for channel, data in event.get("data", {}).items():
                stream = sys.stderr.buffer if channel == "stderr" else sys.stdout.buffer
                stream.write(base64.b64decode(data))
                stream.flush()
            if "end" in event:
                unless_ended.pop_all()
                terminal_mode.close()
                return _status(event["end"])
    raise GuestError("the sandbox did not say how the command ended")


class _Process:
    def __init__(self, guest: Guest, pid: int) -> None:
        self._guest = guest
        self._pid = pid

    def tell(self, method: str, **fields: object) -> bool:
        """False if it is past listening, which its stream of output will explain."""
        try:
            self._guest.call(f"{_SERVICE}/{method}", {"process": {"pid": self._pid}, **fields})
        except AgentenvError:
            return False
        return True

    def feed(self, channel: str) -> None:
        with suppress(OSError):  # we may have been given no input at all
            while data := os.read(_STDIN, CHUNK_BYTES):
                if not self.tell("SendInput", input={channel: base64.b64encode(data).decode()}):
                    # Were its input closed now, it could take the part that it has for the whole.
                    return
        if channel == "stdin":
            self.tell("CloseStdin")


@contextmanager
def _raw_terminal(on_resize: Callable[[], object]) -> Iterator[None]:
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSANOW)  # keeps what was typed ahead
    handler = signal.signal(signal.SIGWINCH, lambda *_: on_resize())
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, handler)
        termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)


def _terminal_size() -> object:
    columns, rows = os.get_terminal_size(_STDIN)
    return {"size": {"cols": columns or 80, "rows": rows or 24}}


def _status(end: Mapping[str, Any]) -> int:
    if not end.get("exited") or end.get("error", end.get("status")) != end.get("status"):
        click.echo(f"The command was ended: {printable(end.get('error'))}", err=True)
    return int(end.get("exitCode", 0)) & 0xFF
