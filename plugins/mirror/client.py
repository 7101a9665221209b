"""Asks other nodes. Nothing that one says is trusted, and no failure of one is more than a miss."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

import aiohttp
from yarl import URL

from agentenv_host.plugin.mirror import Origin
from agentenv_plugins.mirror import protocol
from agentenv_plugins.mirror.files import Setup, Status
from agentenv_plugins.mirror.health import Health
from agentenv_plugins.mirror.ring import SPAN_CHUNKS, Ring
from agentenv_plugins.mirror.server import KEEPALIVE_S
from agentenv_plugins.mirror.tls import tls_context
from agentenv_plugins.mirror.tracker import Claim, Tracker

log = logging.getLogger(__name__)

MAX_TRACKERS_TRIED = 8
"""With those that are skipped, and so cost nothing."""


class Client:
    """Deadlines are on the event loop's clock."""

    def __init__(self, setup: Setup, tracker: Tracker, status: Status) -> None:
        self._me = setup.node_id
        self._timeout_s = setup.timeout_s
        self._tracker = tracker
        self._status = status
        self._health = Health()
        tls = tls_context(setup.identity, for_server=False)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0, keepalive_timeout=KEEPALIVE_S / 2),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        self.set_peers(setup.peers)

    def set_peers(self, peers: Mapping[str, str]) -> None:
        self._peers, self._ring = peers, Ring({self._me, *peers})
        self._status.peers = len(peers)
        self._health.keep_only(peers)

    async def close(self) -> None:
        self.set_peers({})
        await self._session.close()

    async def claim(self, key: str, numbers: Sequence[int], deadline: float) -> Claim:
        """The chunks are of one span. With no tracker in reach, nobody is known to hold them."""
        for node_id in islice(self._ring.trackers(key, numbers[0] // SPAN_CHUNKS), MAX_TRACKERS_TRIED):
            if node_id == self._me:
                return self._tracker.claim(key, numbers, self._me)
            if url := self._url_to_ask(node_id, deadline):
                with self._noting_failure(node_id):
                    url += protocol.claim_path(key, numbers, self._me)
                    _, body = await self._request("PUT", url, protocol.MAX_CLAIM_BYTES, deadline)
                    claim = protocol.decode_claim(body, len(numbers))
                    self._health.note_answer(node_id)
                    return claim
        return Claim(0, [()] * len(numbers))

    async def chunk(self, node_id: str, origin: Origin, number: int, ticket: int, deadline: float) -> bytes | None:
        """Checked. It waits while that node is itself fetching the chunk."""
        if not (url := self._url_to_ask(node_id, deadline)):
            return None
        url += protocol.chunk_path(origin.key, number, ticket, self._timeout_s / 2)
        with self._noting_failure(node_id):
            status = 202
            while status == 202:
                status, body = await self._request("GET", url, origin.length(number), deadline)
            if status == 200 and not self._is_right(node_id, origin, number, body):
                return None
            self._health.note_answer(node_id)
            return body if status == 200 else None
        return None

    def _is_right(self, node_id: str, origin: Origin, number: int, chunk: bytes) -> bool:
        try:
            origin.check(number, chunk)
        except ValueError as error:
            log.error("node %s sent a wrong chunk, %d of %s, and is skipped: %s", node_id, number, origin.key, error)
            self._status.wrong_chunks += 1
            self._health.note_wrong_chunk(node_id)
            return False
        self._status.bytes_from_peers += len(chunk)
        return True

    def _url_to_ask(self, node_id: str, deadline: float) -> str | None:
        """A tracker gives ids and not addresses, so it cannot send this node to anything but a member."""
        is_too_late = asyncio.get_running_loop().time() >= deadline
        return None if is_too_late or self._health.is_skipped(node_id) else self._peers.get(node_id)

    async def _request(self, method: str, url: str, most_bytes: int, deadline: float) -> tuple[int, bytes]:
        async with (
            asyncio.timeout_at(min(asyncio.get_running_loop().time() + self._timeout_s, deadline)),
            self._session.request(method, URL(url, encoded=True), allow_redirects=False) as reply,
        ):
            if reply.status not in (200, 202, 404):
                raise ValueError(f"it answered {reply.status}")
            if reply.content_length is None or reply.content_length > most_bytes:
                raise ValueError("its answer is too long, or of no stated length")
            return reply.status, await reply.read()

    @contextmanager
    def _noting_failure(self, node_id: str) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, ValueError) as error:
            was_silent = isinstance(error, TimeoutError)
            if not self._health.is_skipped(node_id):
                reason = "it did not answer in time" if was_silent else repr(str(error)[:300])
                log.warning("the mirror of node %s is skipped for a while: %s", node_id, reason)
            self._status.failed_requests += 1
            self._health.note_failure(node_id, was_silent=was_silent)
