"""A snapshot store in an S3 bucket. The block server loads this module."""

import asyncio
import functools
import json
import math
import re
import ssl
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from agentenv_host.plugin.blobs import Blob, BlobAddress
from agentenv_host.plugin.errors import InvalidError, SourceError, UnavailableError, host_failure
from agentenv_host.plugin.files import write_whole
from agentenv_host.plugin.store import SnapshotStore

if TYPE_CHECKING:
    from obstore.store import ClientConfig

    from agentenv_plugins.s3.settings import S3Settings

PART_BYTES = 16 << 20
MAX_PARTS = 10_000
"""S3's limit. A layer of over 156 GiB needs larger parts."""
PARALLEL_PARTS = 4
SLOWEST_PART_S = 120
"""What PART_BYTES may take, besides the timeout."""
SMALL_BYTES = 1 << 20
"""The most that is put within the timeout alone."""
RETRY_S = 0.5


class BucketStore(SnapshotStore):
    name = "s3"
    rank = 10

    def __init__(self, settings: "S3Settings", access_file: Path, timeout_scale: float) -> None:
        """Lazy layers name `access_file` rather than hold the credentials, so that those can be rotated."""
        self.location = f"{settings.endpoint or 's3:/'}/{settings.bucket}/{settings.prefix}"
        self._settings = settings
        self._access_file = access_file
        self._scale = timeout_scale

    @functools.cached_property
    def _access(self) -> str:
        return _encode_access(self._settings, self._scale)

    async def start(self) -> None:
        with host_failure("save the keys of the snapshot store"):
            await asyncio.to_thread(lambda: write_whole(self._access_file, self._access))

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        rest, start, part_bytes = iter(chunks), bytearray(), part_bytes_of(key)
        while len(start) < PART_BYTES and (chunk := next(rest, None)) is not None:
            start += chunk
        with _store_errors(), _propagating_errors(chain([bytes(start)], rest)) as whole:
            client = _client(self._access, part_bytes if len(start) > SMALL_BYTES else 0)
            if len(start) < PART_BYTES:
                client.put(key, bytes(start), use_multipart=False)
            else:
                client.put(key, whole, chunk_size=part_bytes, max_concurrency=PARALLEL_PARTS)

    def get(self, key: str) -> bytes | None:
        with _store_errors(), suppress(FileNotFoundError):
            return bytes(_client(self._access).get(key).bytes())
        return None

    def has(self, key: str) -> bool:
        with _store_errors(), suppress(FileNotFoundError):
            return bool(_client(self._access).head(key))
        return False

    def keys(self, folder: str) -> list[str]:
        with _store_errors():
            return [item["path"] for page in _client(self._access).list(folder, chunk_size=1000) for item in page]

    def delete(self, key: str) -> None:
        with _store_errors(), suppress(FileNotFoundError):
            _client(self._access).delete(key)

    def blob(self, key: str, digest: str, size: int) -> Blob:
        location = {"access_file": str(self._access_file), "key": key}
        return _Object(BlobAddress("s3", self.location, location, digest, size), is_for_a_guest=False)


class _Object(Blob):
    def __init__(self, address: BlobAddress, *, is_for_a_guest: bool) -> None:
        self.address, self.digest, self.size = address, address.digest, address.size
        self._access_file, self._key = Path(address.location["access_file"]), address.location["key"]
        self._is_for_a_guest = is_for_a_guest

    def read(self, offset: int, length: int) -> bytes:
        """A failed read can crash a guest, so a read for a guest is retried for `guest_patience_s`."""
        started = time.monotonic()
        while True:
            with host_failure("read the keys of the snapshot store"):
                access = self._access_file.read_text()
            try:
                return self._read_once(access, offset, length)
            except UnavailableError:
                if not self._is_for_a_guest or time.monotonic() > started + json.loads(access)["guest_patience_s"]:
                    raise
            time.sleep(RETRY_S)

    def _read_once(self, access: str, offset: int, length: int) -> bytes:
        with _store_errors():
            try:
                data = bytes(_client(access).get_range(self._key, start=offset, length=length)) if length else b""
            except FileNotFoundError:
                raise SourceError(f"{self._key} is missing from the snapshot store") from None
        if len(data) != length:
            raise SourceError(f"{self._key} in the snapshot store is cut short")
        return data

    def unchecked_chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, PART_BYTES):
            yield self.read(offset, min(PART_BYTES, self.size - offset))


def open_blob(address: BlobAddress) -> Blob:
    return _Object(address, is_for_a_guest=True)


def part_bytes_of(key: str) -> int:
    """Some stores want equal parts, so their size is settled first, by the size that a layer's key ends in."""
    layer = re.fullmatch(r"layers/.*-(\d+)", key)
    return PART_BYTES * max(math.ceil(int(layer[1]) / (PART_BYTES * MAX_PARTS)), 1) if layer else PART_BYTES


def _encode_access(settings: "S3Settings", timeout_scale: float) -> str:
    config = {"bucket": settings.bucket, "region": settings.region, "endpoint": settings.endpoint}
    if settings.virtual_hosted:
        config["virtual_hosted_style_request"] = "true"
        config["endpoint"] = settings.endpoint and settings.endpoint.replace("://", f"://{settings.bucket}.", 1)
    if settings.secret_access_key:
        config["access_key_id"] = settings.access_key_id
        config["secret_access_key"] = settings.secret_access_key.get_secret_value()
    fields = {
        "format": 1,
        "config": {name: value for name, value in config.items() if value},
        "prefix": settings.prefix,
        "timeout_s": settings.timeout_s * timeout_scale,
        "guest_patience_s": settings.guest_patience_s * timeout_scale,
    }
    return json.dumps(fields | ({"authority": _read_authority(settings.authority)} if settings.authority else {}))


def _read_authority(path: Path) -> str:
    try:
        ssl.create_default_context(cafile=path)
        return path.read_text(errors="replace")
    except OSError as error:
        raise InvalidError(f"cannot load s3.authority, {path}: {error.strerror}", hint="give a PEM file") from error


@functools.lru_cache(maxsize=4)
def _client(access: str, upload_bytes: int = 0) -> S3Store:
    """A request fails once the store has been silent for the timeout. It is silent throughout an upload, though."""
    fields = json.loads(access)
    timeout = timedelta(seconds=fields["timeout_s"])
    options: ClientConfig = {
        "allow_http": fields["config"].get("endpoint", "").startswith("http:"),
        "connect_timeout": timeout,
        "timeout": timeout + timedelta(seconds=SLOWEST_PART_S * max(upload_bytes / PART_BYTES, 1)),
    }
    if not upload_bytes:
        options["read_timeout"] = timeout
    if "authority" in fields:
        options["root_certificate"] = fields["authority"]
    return S3Store(
        prefix=fields["prefix"],
        config=fields["config"],
        disable_bulk_delete=True,  # some stores lack that call, and we delete one key at a time
        client_options=options,
        retry_config={"max_retries": 3, "retry_timeout": timeout},
    )


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except (PermissionDeniedError, UnauthenticatedError) as error:
        raise UnavailableError("the snapshot store refused its keys", hint="see the table [s3]") from error
    except (BaseError, OSError) as error:
        if "No CA certificates" in str(error):  # the client wants some even for HTTP, and its summary does not say so
            raise UnavailableError("this host has no CA certificates", hint="install ca-certificates") from error
        raise UnavailableError(f"the snapshot store failed: {_summary(error)}") from error


def _summary(error: Exception) -> str:
    """The message without the URL and the timings, so that a repeated failure is logged once."""
    return re.sub(r"Error performing .* - ", "", str(error).splitlines()[0])[:300]


@contextmanager
def _propagating_errors(chunks: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
    """Re-raises an error from `chunks` unchanged, which obstore would wrap as its own.

    The chunks are read in another thread, since their source may call obstore, which is not re-entrant.
    """
    failures: list[Exception] = []

    def watched() -> Iterator[bytes]:
        try:
            with ThreadPoolExecutor(1) as thread:
                while (chunk := thread.submit(lambda: next(chunks, None)).result()) is not None:
                    yield chunk
        except Exception as error:
            failures.append(error)
            raise

    try:
        yield watched()
    finally:
        if failures:
            raise failures[0]
