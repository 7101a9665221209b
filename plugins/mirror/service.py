"""The mirror as the block server sees it. It runs while the agent's setup file exists, with or without the agent."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agentenv_host.plugin.errors import AgentenvError, HostError
from agentenv_host.plugin.mirror import Chunks, Held, Mirror, Origin
from agentenv_plugins.mirror.files import Files, Setup, Status

if TYPE_CHECKING:
    from agentenv_plugins.mirror.node import MirrorNode

log = logging.getLogger(__name__)

INTERVAL_S = 1


def open_mirror(runtime: Path, held: Held) -> Mirror:
    mirror = PeerMirror(runtime, held)
    threading.Thread(target=mirror.follow_setup, daemon=True).start()
    return mirror


class PeerMirror(Mirror):
    def __init__(self, runtime: Path, held: Held) -> None:
        self._files = Files(runtime)
        self._held = held
        self._node: MirrorNode | None = None
        self._applied: tuple[int, int] | None = None
        self._reported: Status | None = None

    @property
    def has_peers(self) -> bool:
        return bool((node := self._node) and node.status.peers)

    def fetching(self, origin: Origin, numbers: Sequence[int]) -> AbstractContextManager[Chunks]:
        return node.fetcher.fetching(origin, numbers) if (node := self._node) else super().fetching(origin, numbers)

    def follow_setup(self) -> None:
        last_failure = None
        while True:
            try:
                self.refresh()
                last_failure = None
            except Exception as error:
                if repr(error) != last_failure:
                    is_expected = isinstance(error, AgentenvError)
                    log.error("layers are not shared with other nodes: %s", error, exc_info=not is_expected)
                last_failure = repr(error)
            time.sleep(INTERVAL_S)

    def refresh(self) -> None:
        try:
            if (version := self._files.setup_version()) != self._applied:
                self._apply(self._files.read_setup())
                self._applied = version
        finally:
            if (status := replace(self._node.status) if self._node else Status()) != self._reported:
                self._files.write_status(status)
                self._reported = status

    def _apply(self, setup: Setup | None) -> None:
        if (node := self._node) and node.setup != setup:
            self._node = None
            node.close()
        if self._node and setup:
            self._node.set_peers(setup.peers)
        elif setup:
            from agentenv_plugins.mirror.node import MirrorNode  # imported late: aiohttp costs memory

            try:
                self._node = MirrorNode(setup, self._held)
            except OSError as error:
                message = f"cannot listen on {setup.bind}, port {setup.port}: {error.strerror}"
                raise HostError(message, hint="set mirror.bind or mirror.port") from error
