"""The CLI's calls to a sandbox's envd."""

import base64
import http.client
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from agentenv_host.plugin import envd
from agentenv_host.plugin.client import Content
from agentenv_host.plugin.errors import AgentenvError, ConflictError, GuestError
from agentenv_plugins.cli.client import Client

CHUNK_BYTES = 1 << 20


class Guest:
    def __init__(self, client: Client, sandbox: Mapping[str, Any], user: str | None) -> None:
        """`sandbox` is the API's description of it."""
        self._client = client
        self._sandbox = sandbox
        self._user = user
        self._headers = {"E2b-Sandbox-Id": sandbox["sandboxID"], "X-Access-Token": sandbox["envdAccessToken"]}
        if user:
            self._headers["Authorization"] = f"Basic {base64.b64encode(f'{user}:'.encode()).decode()}"

    @classmethod
    def by_prefix(cls, prefix: str, user: str | None) -> "Guest":
        client = Client()
        return cls(client, client.call("GET", client.sandbox_path(prefix)), user)

    def as_root(self) -> "Guest":
        return Guest(self._client, self._sandbox, "root")

    def call(self, method: str, message: object) -> Any:
        with self._request("POST", method, "application/json", json.dumps(message).encode()) as reply:
            return json.loads(reply.read(envd.MAX_FRAME_BYTES))

    def stream(self, method: str, message: object) -> Iterator[Any]:
        return self._replies(method, envd.frame(message))

    def send_stream(self, method: str, messages: Iterable[object]) -> None:
        for _ in self._replies(method, map(envd.frame, messages)):
            pass

    def _replies(self, method: str, frames_out: Content) -> Iterator[Any]:
        frames = envd.FrameSplitter()
        with self._request("POST", method, envd.STREAM_CONTENT_TYPE, frames_out) as reply:
            while chunk := reply.read1():
                for flags, received in map(envd.decode, frames.feed(chunk)):
                    if not flags & envd.END_OF_STREAM:
                        yield received
                    elif "error" in received:
                        raise GuestError(str(received["error"].get("message")))

    def upload(self, path: str, content: Content) -> None:
        with self._request("POST", self._file_route(path), "application/octet-stream", content):
            pass

    def download(self, path: str) -> Iterator[bytes]:
        with self._request("GET", self._file_route(path), None, None) as reply:
            yield from iter(lambda: reply.read(CHUNK_BYTES), b"")
            if reply.length:  # http.client takes a short body for a whole one
                raise GuestError("the stream from the sandbox was cut short")

    def _file_route(self, path: str) -> str:
        query = {"path": path} | ({"username": self._user} if self._user else {})
        return f"/files?{urlencode(query, errors='surrogateescape')}"

    @contextmanager
    def _request(self, method: str, path: str, kind: str | None, body: Content) -> Iterator[http.client.HTTPResponse]:
        headers, sandbox_id = self._headers | ({"Content-Type": kind} if kind else {}), self._headers["E2b-Sandbox-Id"]
        try:
            with self._client.request(method, path, headers, body) as reply:
                yield reply
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise GuestError(f"the stream from the sandbox broke: {error}") from error
        except AgentenvError as error:
            if error.message.endswith("was not found: it is paused"):  # in the words that the SDKs look for
                raise ConflictError(f"sandbox {sandbox_id} is paused", hint=f"agentenv resume {sandbox_id}") from error
            raise
