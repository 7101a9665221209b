"""A blob in a registry. The block server loads this module."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress

import httpx

from agentenv_host.plugin.blobs import Blob, BlobAddress
from agentenv_host.plugin.errors import AgentenvError, NotFoundError, SourceError
from agentenv_plugins.oci import trace_tags
from agentenv_plugins.oci.session import Access, Session, TransientError


def open_blob(address: BlobAddress) -> Blob:
    return RegistryBlob(Session(Access(**address.location)), address.digest, address.size)


class RegistryBlob(Blob):
    def __init__(self, session: Session, digest: str, size: int, index_digest: str | None = None) -> None:
        self._session = session
        self._redirect: httpx.URL | None = None
        """Where the registry last sent a request for a range."""
        self.digest = digest
        self.size = size
        self.index_digest = index_digest
        # A guest blocks on a lazy read, so that waits less for a rate limit than a pull does.
        lazy = dataclasses.replace(session.access, max_wait_s=session.access.timeout_s)
        # Credentials from one request may expire, so layers fetched with them are not shared with other images.
        login = f" {hashlib.sha256(repr(lazy).encode()).hexdigest()}" if lazy.username else ""
        # Nor may a layer that was taken in unchecked, or on another manifest's word, stand in for this one.
        server = lazy.registry + login + (f" {index_digest}" if index_digest else "")
        self.address = BlobAddress("oci", server, dataclasses.asdict(lazy), digest, size)

    def read(self, offset: int, length: int) -> bytes:
        def attempt() -> bytes:
            try:
                return b"".join(self._range(offset, length))
            except (TransientError, httpx.TransportError):
                self._redirect = None  # the registry may know a better server
                raise

        return self._session.retrying(f"read {self.digest}", attempt)

    def read_trace(self) -> str:
        return trace_tags.read_trace(self._session, self.digest)

    def write_trace(self, trace: str) -> None:
        trace_tags.write_trace(self._session.access, self.digest, trace)

    def unchecked_chunks(self) -> Iterator[bytes]:
        """An interrupted transfer resumes where it stopped."""
        done = 0
        chunks: Iterator[bytes] = iter(())

        def restart() -> bytes:
            nonlocal chunks
            chunks = self._range(done, self.size - done, may_skip=True)
            return next(chunks)

        while done < self.size:
            chunk = None
            with suppress(TransientError, httpx.TransportError):
                chunk = next(chunks, None)
            chunk = chunk or self._session.retrying(f"download {self.digest}", restart)
            done += len(chunk)
            yield chunk

    def _range(self, offset: int, length: int, *, may_skip: bool = False) -> Iterator[bytes]:
        """With `may_skip`, a registry that ignores Range is accepted, and the bytes before `offset` are discarded."""
        whole = length == self.size
        wanted = f"{offset}-{offset + length - 1}"
        with closing(self._ask_registry({}) if whole else self._ask_for_range(wanted)) as reply:
            skip = 0 if reply.status_code == 206 else offset
            if reply.status_code != 206 and not (whole or may_skip):
                raise SourceError(f"{self._session.access.registry} serves no ranges, which lazy layers need")
            if reply.status_code == 206 and reply.headers.get("Content-Range") not in (
                f"bytes {wanted}/{total}" for total in (self.size, "*")
            ):
                raise TransientError("it sent another range, or its blob has another size")
            for received in reply.iter_raw():
                chunk, skip = received[skip:][:length], max(skip - len(received), 0)
                length -= len(chunk)
                if chunk:
                    yield chunk
                elif not length:
                    break  # there is more than was asked for
        if length:
            raise TransientError("its reply was cut short")

    def _ask_for_range(self, wanted: str) -> httpx.Response:
        """Goes straight to the last redirect. Stores report its expiry in many ways, so any failure renews it."""
        headers = {"Range": f"bytes={wanted}"}
        if redirect := self._redirect:
            with suppress(AgentenvError, TransientError, httpx.HTTPError):
                if (reply := self._session.send("GET", str(redirect), headers)).status_code == 206:
                    return reply
                reply.close()
            self._redirect = None
        reply = self._ask_registry(headers)
        self._redirect = reply.url if reply.history else None
        return reply

    def _ask_registry(self, headers: Mapping[str, str]) -> httpx.Response:
        try:
            return self._session.send("GET", f"blobs/{self.digest}", headers)
        except NotFoundError as error:
            raise SourceError(f"the blob {self.digest} was {error}") from None
