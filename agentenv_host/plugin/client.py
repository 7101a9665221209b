"""A command's connection to an agent. The standard library's client starts in a tenth of aiohttp's time."""

import http.client
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from agentenv_host.plugin.address import api_key_path, local_url
from agentenv_host.plugin.callers import TEAM_HEADER
from agentenv_host.plugin.errors import AgentenvError, HostError, InvalidError, NotFoundError
from agentenv_host.plugin.nodes import COMPLETE, UNANSWERED

Content = bytes | Iterable[bytes] | None
_ID_LENGTH = 20


class RefusedError(AgentenvError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, hint="set AGENTENV_API_KEY" if status == 401 else None)
        self.status = status


def agent_address() -> tuple[str, str]:
    """The URL and the API key: from the environment, or else those of the agent on this machine."""
    url, key = os.environ.get("AGENTENV_URL"), os.environ.get("AGENTENV_API_KEY")
    if url and key:
        return url, key
    from agentenv_host.plugin.config_file import load_agent_settings

    settings = load_agent_settings()
    path = api_key_path(settings.home)
    try:
        return url or local_url(settings.listen), settings.api_key or path.read_text().strip()
    except OSError as error:
        hint = "set AGENTENV_API_KEY, or use sudo once the agent has run"
        raise HostError(f"cannot read the API key from {path}: {error.strerror}", hint=hint) from error


def path_of(*segments: str) -> str:
    return "".join(f"/{quote(segment, safe='')}" for segment in segments)


class AgentClient:
    def __init__(self, *, partial_lists: bool = False) -> None:
        """A list fails if a node of the cluster does not answer, unless `partial_lists`."""
        self._url, self._key = agent_address()
        self._lists = {} if partial_lists else {COMPLETE: "true"}
        self.unanswered_nodes: set[str] = set()
        """Those whose part any list has lacked."""
        self._team = {TEAM_HEADER: team} if (team := os.environ.get("AGENTENV_TEAM")) else {}

    def call(self, method: str, path: str, body: object = None) -> Any:
        return self.send(method, path, None if body is None else json.dumps(body).encode())

    def send(self, method: str, path: str, content: Content) -> Any:
        with self.open(method, path, content) as reply:
            return json.loads(reply.read() or "null")

    def open(self, method: str, path: str, content: Content = None) -> http.client.HTTPResponse:
        """Like `request`, with the API key."""
        reply = self.request(method, path, {"X-API-Key": self._key, **self._team, **self._lists}, content)
        self.unanswered_nodes.update(filter(None, reply.getheader(UNANSWERED, "").split(",")))
        return reply

    def list_all(self, path: str, **filters: str | None) -> list[Any]:
        items: list[Any] = []
        query = {name: value for name, value in filters.items() if value} | {"limit": "1000"}
        while True:
            with self.open("GET", f"{path}?{urlencode(query)}") as reply:
                items += json.load(reply)
            if not (token := reply.getheader("X-Next-Token")):
                return items
            query["nextToken"] = token

    def sandbox_path(self, prefix: str, *rest: str) -> str:
        return path_of("sandboxes", self.sandbox_id(prefix), *rest)

    def sandbox_id(self, prefix: str) -> str:
        """Of the one sandbox whose id starts with `prefix`, or failing that, of one that ended lately."""

        def among(items: list[Any]) -> list[str]:
            return [item["sandboxID"] for item in items if prefix and item["sandboxID"].startswith(prefix)]

        if len(prefix) >= _ID_LENGTH:
            return prefix
        match among(self.list_all("/v2/sandboxes")) or among(self.call("GET", "/endings?limit=1000")):
            case [sandbox_id]:
                return sandbox_id
            case []:
                raise NotFoundError(f"no sandbox's id starts with {prefix!r}", hint="see agentenv ls")
            case several:
                raise InvalidError(f"{prefix!r} could be any of {', '.join(several[:5])}", hint="give more of the id")

    def request(
        self, method: str, path: str, headers: Mapping[str, str], body: Content = None
    ) -> http.client.HTTPResponse:
        """Without the API key. The reply is a success, and the caller closes it."""
        try:
            url = urlsplit(self._url)
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[url.scheme]
            connection = kind(url.netloc, blocksize=1 << 20)
            with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before the whole body has gone
                connection.request(method, url.path.rstrip("/") + path, body, {"Connection": "close", **headers})
            reply: http.client.HTTPResponse = connection.getresponse()
        except (KeyError, ValueError, http.client.InvalidURL) as error:
            hint = "AGENTENV_URL looks like http://HOST:PORT, and the API key is one word"
            raise InvalidError(f"cannot make a request to {self._url!r}", hint=hint) from error
        except (OSError, http.client.HTTPException) as error:
            hint = "start it with agentenv serve, or set AGENTENV_URL"
            raise HostError(f"cannot reach the agent at {self._url}: {error}", hint=hint) from error
        if reply.status < 300:
            return reply
        with reply:
            text = reply.read(4096).decode(errors="replace")
        try:
            message = str(json.loads(text)["message"])
        except (ValueError, KeyError, TypeError):
            message = f"{self._url} answered {reply.status}: {text[:200]}"
        raise RefusedError(message, reply.status)
