"""A program of the tools drive, run in a sandbox as a filter of bytes."""

import base64
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress

from agentenv_host.plugin.errors import AgentenvError, GuestError
from agentenv_host.plugin.tree_archive import MAX_STDERR_BYTES
from agentenv_plugins.cli.guest import Guest

_SERVICE = "/process.Process"


def output_of(
    guest: Guest, argv: Sequence[str], warn: Callable[[str], None], stdin: Iterable[bytes] | None = None
) -> Generator[bytes, None, None]:
    """What it says on standard error is the error if it fails, and warnings otherwise. Closing this ends it."""
    request = {"process": {"cmd": argv[0], "args": argv[1:], "cwd": "/"}, "stdin": stdin is not None}
    said, unsent = b"", None
    with ExitStack() as unless_ended:
        for message in guest.stream(f"{_SERVICE}/Start", request):
            event = message.get("event", {})
            if "start" in event:
                process = {"process": {"pid": event["start"]["pid"]}}
                unless_ended.callback(_tell, guest, "SendSignal", process | {"signal": "SIGNAL_SIGTERM"})
                unsent = None if stdin is None else _feed(guest, process, stdin)
            data = event.get("data", {})
            yield base64.b64decode(data.get("stdout", ""))
            if len(said := said + base64.b64decode(data.get("stderr", ""))) > MAX_STDERR_BYTES:
                raise GuestError("the sandbox sends error messages without end")
            if "end" in event:
                unless_ended.pop_all()
                text = said.decode(errors="replace").strip()
                if event["end"].get("exitCode") or unsent:
                    raise GuestError(f"in the sandbox: {text or unsent or event['end'].get('error')}")
                for line in text.splitlines():
                    warn(line)
                return
    raise GuestError("the sandbox did not say how the copy ended")


def _feed(guest: Guest, process: object, stdin: Iterable[bytes]) -> AgentenvError | None:
    """Returns why it could not. The program may well have ended, and then its own words are the better reason."""
    data = ({"data": {"input": {"stdin": base64.b64encode(chunk).decode()}}} for chunk in stdin)
    failure = None
    try:
        guest.send_stream(f"{_SERVICE}/StreamInput", itertools.chain([{"start": process}], data))
    except AgentenvError as error:
        failure = error
    _tell(guest, "CloseStdin", process)
    return failure


def _tell(guest: Guest, method: str, message: object) -> None:
    with suppress(AgentenvError):  # it is past listening, which its stream of output explains
        guest.call(f"{_SERVICE}/{method}", message)
