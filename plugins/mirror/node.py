"""Wires the parts of a running mirror together, on an event loop of its own."""

import asyncio
import functools
import threading
from collections.abc import Mapping
from contextlib import AsyncExitStack

from agentenv_host.plugin.mirror import Held
from agentenv_plugins.mirror.client import Client
from agentenv_plugins.mirror.fetcher import Fetcher
from agentenv_plugins.mirror.files import Setup, Status
from agentenv_plugins.mirror.server import Server
from agentenv_plugins.mirror.tracker import Tracker
from agentenv_plugins.mirror.transfers import Transfers


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """It is never stopped, so a fetch that is under way when its mirror closes still comes to an end."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mirror", daemon=True).start()
    return loop


class MirrorNode:
    """It listens once it is made, or raises OSError. Its calls block."""

    def __init__(self, setup: Setup, held: Held) -> None:
        self.setup, self.status = setup, Status()
        asyncio.run_coroutine_threadsafe(self._start(held), _loop()).result()

    def set_peers(self, peers: Mapping[str, str]) -> None:
        _loop().call_soon_threadsafe(self._client.set_peers, peers)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._exit.aclose(), _loop()).result()

    async def _start(self, held: Held) -> None:
        setup, status, tracker, transfers = self.setup, self.status, Tracker(), Transfers(_loop())
        async with AsyncExitStack() as undo:
            await undo.enter_async_context(Server(setup, tracker, transfers, held, status).listening())
            self._client = Client(setup, tracker, status)
            undo.push_async_callback(self._client.close)
            self.fetcher = Fetcher(self._client, transfers, status, setup.patience_s)
            self._exit = undo.pop_all()
