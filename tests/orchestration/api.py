"""Requests to the simulated agent's HTTP API, without sockets."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any
from unittest import mock

from aiohttp import StreamReader
from aiohttp.test_utils import make_mocked_request

from agentenv_host.api.app import make_app

KEY = "key"


@dataclass
class Answer:
    status: int
    body: Any
    headers: Any


class Api:
    def __init__(self, sim):
        self._sim = sim
        self._agent = self._app = None

    def call(self, *arguments, **options):
        return self._sim.finish(self.begin(*arguments, **options))

    def begin(self, method, path, body=None, headers=None):
        """`body` is sent as it is if it is bytes. Cancelling the task is what a client's leaving does."""
        if self._agent is not self._sim.agent:
            self._agent, self._app = self._sim.agent, make_app(self._sim.agent, lambda: KEY)
            self._app.freeze()
        content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        return self._sim.begin(self._exchange, method, path, content, {"X-API-Key": KEY} | (headers or {}))

    async def _exchange(self, method, path, content, headers):
        payload = StreamReader(mock.Mock(), 1 << 20, loop=asyncio.get_running_loop())
        payload.feed_data(content)
        payload.feed_eof()
        request = make_mocked_request(method, path, headers, app=self._app, payload=payload)
        response = await self._app._handle(request)
        return Answer(response.status, json.loads(response.body or "null"), response.headers)
