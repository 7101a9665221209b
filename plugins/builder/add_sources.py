"""The files that the client prepares for ADD: downloads, and tars that the guest could not decompress.

It is the client that downloads, so no request to the API can make a host fetch a URL.
"""

import email.utils
import gzip
import hashlib
import ipaddress
import itertools
import os
import re
import socket
import ssl
import tarfile
import tempfile
import threading
import time
import urllib.request
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path
from typing import Any

import httpx
import zstandard

MAX_REDIRECTS = 10
SILENCE_S = 60
DEADLINE_S = 3600
_CHUNK_BYTES = 1 << 20
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
"""A frame, or a skippable one."""


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _seconds_of(http_date: str) -> float:
    """As in Docker, 0 for one that cannot be read."""
    try:
        moment = email.utils.parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return 0
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _until(deadline: float, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if time.monotonic() >= deadline:
            raise httpx.ReadTimeout("too late")
        yield chunk


@contextmanager
def _closed_at(deadline: float, client: httpx.Client) -> Iterator[None]:
    """Its own timeouts apply to each read, and so let a server send headers for ever."""
    timer = threading.Timer(deadline - time.monotonic(), client.close)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@dataclass
class AddSources:
    folder: Path
    """Keeps the files until they have been uploaded."""
    allow_private: bool = False
    """Otherwise a Dockerfile reaches only what its RUN steps could, and not the client's own network."""
    max_bytes: int = 64 << 30
    """Of all the files that it keeps."""
    _kept_bytes: int = field(default=0, init=False)

    def download(self, url: str, checksum: str) -> tuple[str, Path]:
        """Its name and its content. Raises ValueError."""
        if checksum and not re.fullmatch("sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}", checksum):
            raise ValueError("write --checksum=sha256: and 64 hex digits in lower case")
        algorithm, shown = checksum.partition(":")[0], without_passwords(url)[:200]
        deadline = time.monotonic() + DEADLINE_S
        try:
            with self._response(httpx.URL(url), deadline) as response:
                path = self._saved(_until(deadline, response.iter_raw()))
            if response.headers.get("Content-Encoding", "").lower() == "gzip":  # as in Go, any other is left as it is
                path = self._gunzipped(path)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            reason = without_passwords(str(error)) if time.monotonic() < deadline else f"it took over {DEADLINE_S} s"
            raise ValueError(f"cannot download {shown}: {reason}") from None
        with path.open("rb") as file:
            if checksum and checksum != (found := f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"):
                raise ValueError(f"{shown} has the checksum {found}, not {checksum}")
        os.utime(path, (0, _seconds_of(response.headers.get("Last-Modified", ""))))
        name = httpx.URL(url).path.rstrip("/").rpartition("/")[2]
        return "__unnamed__" if name in ("", ".", "..") else name, path

    def unpackable(self, path: Path) -> Path:
        """The tar in a zstd file. Any other file stays as it is."""
        if not path.is_file():
            return path
        with path.open("rb") as file:
            if not _ZSTD.match(file.read(4)):
                return path
            file.seek(0)
            plain = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            try:
                tarfile.TarInfo.frombuf(start := plain.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
            except (zstandard.ZstdError, tarfile.TarError):
                return path
            try:
                return self._saved(itertools.chain([start], iter(lambda: plain.read(_CHUNK_BYTES), b"")))
            except zstandard.ZstdError as error:
                raise ValueError(f"{path.name} is damaged: {error}") from None

    def _gunzipped(self, path: Path) -> Path:
        try:
            with gzip.open(path) as plain:
                return self._saved(iter(lambda: plain.read(_CHUNK_BYTES), b""))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"its gzip encoding is damaged: {error}") from None
        finally:
            self._kept_bytes -= path.stat().st_size
            path.unlink()

    def _saved(self, chunks: Iterator[bytes]) -> Path:
        """With the mode that Docker gives a download."""
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            for chunk in chunks:
                self._kept_bytes += len(chunk)
                if self._kept_bytes > self.max_bytes:
                    raise ValueError(f"what ADD downloads and decompresses takes over {self.max_bytes >> 20} MiB")
                file.write(chunk)
        return Path(file.name)

    @contextmanager
    def _response(self, url: httpx.URL, deadline: float) -> Iterator[httpx.Response]:
        """Each redirect is checked as the first URL is."""
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError("it leads to something that is no HTTP or HTTPS URL")
            proxy = None if urllib.request.proxy_bypass(url.host) else urllib.request.getproxies().get(url.scheme)
            proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
            if proxy and not proxy.startswith(("http://", "https://")):
                raise ValueError(f"{url.scheme.upper()}_PROXY is not the URL of an HTTP or HTTPS proxy")
            with suppress(socket.gaierror):  # a proxy may know the name, and without one the request says so
                for *_, address in socket.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM):
                    self._check_address(str(address[0]))
            if time.monotonic() >= deadline:
                raise httpx.ConnectTimeout("too late")
            authorities, checks = ssl.create_default_context(), {} if proxy else {"trace": self._check_peer}
            with (
                httpx.Client(proxy=proxy, verify=authorities, timeout=SILENCE_S, trust_env=False) as client,
                _closed_at(deadline, client),
                client.stream("GET", url, headers={"Accept-Encoding": "gzip"}, extensions=checks) as response,
            ):
                if response.is_success:
                    yield response
                    return
                if not response.next_request:
                    raise ValueError(f"the server answered {response.status_code}")
                url = response.next_request.url
        raise ValueError(f"it has more than {MAX_REDIRECTS} redirects")

    def _check_peer(self, event: str, details: Mapping[str, Any]) -> None:
        """Before the request is sent, since a name may resolve to something else the second time."""
        if event == "connection.connect_tcp.complete":
            try:
                self._check_address(details["return_value"].get_extra_info("server_addr")[0])
            except ValueError:
                details["return_value"].close()
                raise

    def _check_address(self, address: str) -> None:
        if not (self.allow_private or ipaddress.ip_address(address).is_global):
            raise ValueError(
                f"{address} is not a public address; if you trust the Dockerfile, pass --allow-private-urls"
            )
