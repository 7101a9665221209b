"""The operations that `agentenv bench` times, on sandboxes and snapshots of its own."""

import json
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agentenv_host.plugin import server_timing
from agentenv_host.plugin.client import RefusedError, path_of
from agentenv_host.plugin.errors import AgentenvError, GuestError
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.guest import Guest

TIMEOUT_S = 600
"""Of its sandboxes, so that even a bench that is killed leaves none running for long."""


@dataclass(frozen=True)
class Sample:
    elapsed_ms: float
    phases_ms: dict[str, float]


class Trial:
    """One sandbox's life. Its steps are called in their order, and `clean_up` after any of them."""

    def __init__(self, client: Client, template: str, command: Sequence[str]) -> None:
        self._client = client
        self._template = template
        self._command = command
        self._snapshot = f"bench-{uuid.uuid4().hex}"
        self.leftovers: list[str] = []
        """The paths of all that it has made and not yet deleted."""

    def steps(self) -> dict[str, Callable[[], Sample]]:
        steps = self.create, self.exec, self.pause, self.resume, self.snapshot, self.fork, self.rollback, self.kill
        return {step.__name__: step for step in steps}

    def create(self) -> Sample:
        body = {"templateID": self._template, "timeout": TIMEOUT_S, "metadata": {"agentenv": "bench"}}
        sample, sandbox = self._timed("POST", "/v2/sandboxes", body)
        self._path = path_of("sandboxes", sandbox["sandboxID"])
        self.leftovers.append(self._path)
        self._guest = Guest(self._client, sandbox, None)
        return sample

    def exec(self) -> Sample:
        """The agent only relays it, so its phases are told apart here."""
        request = {"process": {"cmd": self._command[0], "args": self._command[1:]}}
        started, seen_ms, end = time.perf_counter(), dict[str, float](), None
        for message in self._guest.stream("/process.Process/Start", request):
            event = message.get("event", {})
            seen_ms |= dict.fromkeys(event, _ms_since(started))
            end = event.get("end", end)
        if not end or not end.get("exited") or end.get("exitCode"):
            raise GuestError(f"the command {self._command[0]!r} failed: {end}", hint="choose another with --command")
        return Sample(_ms_since(started), {"start": seen_ms["start"], "run": seen_ms["end"] - seen_ms["start"]})

    def pause(self) -> Sample:
        return self._timed("POST", f"{self._path}/pause", {})[0]

    def resume(self) -> Sample:
        return self._timed("POST", f"{self._path}/resume", {"timeout": TIMEOUT_S})[0]

    def snapshot(self) -> Sample:
        self.leftovers.append(path_of("templates", self._snapshot))
        return self._timed("POST", f"{self._path}/snapshots", {"name": self._snapshot})[0]

    def fork(self) -> Sample:
        sample, (outcome,) = self._timed("POST", f"{self._path}/fork", {"count": 1, "timeout": TIMEOUT_S})
        if "error" in outcome:
            raise RefusedError(outcome["error"]["message"], outcome["error"]["code"])
        self.leftovers.append(path_of("sandboxes", outcome["sandbox"]["sandboxID"]))
        return sample

    def rollback(self) -> Sample:
        return self._timed("POST", f"{self._path}/rollback", {"snapshotID": self._snapshot})[0]

    def kill(self) -> Sample:
        sample, _ = self._timed("DELETE", self._path, None)
        self.leftovers.remove(self._path)
        return sample

    def describe_snapshot(self) -> Any:
        return self._client.call("GET", path_of("snapshots", self._snapshot))

    def clean_up(self) -> None:
        """What cannot be deleted stays in `leftovers`."""
        self.leftovers = [path for path in self.leftovers if not self._delete(path)]

    def _delete(self, path: str) -> bool:
        try:
            self._client.call("DELETE", path)
        except AgentenvError as error:
            return isinstance(error, RefusedError) and error.status == 404
        return True

    def _timed(self, method: str, path: str, body: object) -> tuple[Sample, Any]:
        content, started = None if body is None else json.dumps(body).encode(), time.perf_counter()
        with self._client.open(method, path, content) as reply:
            text = reply.read()
        sample = Sample(_ms_since(started), server_timing.milliseconds_in(reply.getheader(server_timing.HEADER, "")))
        return sample, json.loads(text or "null")


def _ms_since(started: float) -> float:
    return (time.perf_counter() - started) * 1000
