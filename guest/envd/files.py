"""`GET /files` and `POST /files`.

As in E2B, these act with root's rights. The user only decides where relative paths start and who owns
what is written.
"""

import os
import zlib
from collections.abc import AsyncIterator
from contextlib import ExitStack
from io import BufferedReader

from .accounts import Account, find_account
from .control import Sandbox
from .directories import make_directories
from .entries import as_unicode
from .errors import InvalidRequest, explaining
from .gunzip import GZIP_FORMAT, Gunzip
from .http_server import Exchange
from .metadata import metadata_in, replace_metadata
from .multipart import MultipartParser, Part
from .regular_files import open_regular
from .worker import Worker

BLOCK_BYTES = 256 * 1024
MAX_FILES_PER_UPLOAD = 10_000
OCTET_STREAM = "application/octet-stream"


async def download(exchange: Exchange, sandbox: Sandbox) -> None:
    path = _account(exchange, sandbox).resolve(_required_path(exchange.head.query.get("path")))
    with Worker() as worker, explaining("read", path):
        file, block = await worker.run(_open_and_read, path)
        worker.on_exit(file.close)
        # HTTP libraries offer a list of encodings unasked. Only a client that names gzip alone wants it enough
        # to spend the guest's CPU on it.
        if exchange.head.headers.get("accept-encoding", "").lower() == "gzip":
            await _send_gzipped(exchange, worker, file, block)
            return
        # The length comes from reading, never from stat: logs grow, and /proc and /sys misstate theirs.
        if len(block) < BLOCK_BYTES:
            exchange.reply(200, OCTET_STREAM, block)
            return
        exchange.start_stream(OCTET_STREAM, block)
        while block := await worker.run(file.read, BLOCK_BYTES):
            exchange.write(block)
            await exchange.connection.drain()
        exchange.end_stream(b"")


async def _send_gzipped(exchange: Exchange, worker: Worker, file: BufferedReader, block: bytes) -> None:
    packer = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=GZIP_FORMAT)
    exchange.start_stream(OCTET_STREAM, b"", encoding="gzip")
    while block:
        exchange.write(await worker.run(packer.compress, block))
        await exchange.connection.drain()
        block = await worker.run(file.read, BLOCK_BYTES)
    exchange.end_stream(packer.flush())


async def upload(exchange: Exchange, sandbox: Sandbox) -> None:
    metadata = metadata_in(exchange.head.headers)
    writer = _Writer(_account(exchange, sandbox), metadata)
    with Worker() as worker:
        worker.on_exit(writer.close)
        async for item in _paths_and_content(exchange):
            if isinstance(item, str):
                await worker.run(writer.open, item)
            else:
                await worker.run(writer.write, item)
        # Before the reply, or a program that was just uploaded could still be too busy to run.
        await worker.run(writer.close)
    if not writer.paths:
        raise InvalidRequest("the form has no field named 'file'")
    alike = {"type": "file", "metadata": metadata} if metadata else {"type": "file"}
    entries = [{"name": os.path.basename(path), "path": path, **alike} for path in map(as_unicode, writer.paths)]
    exchange.reply_json(200, entries)


async def _paths_and_content(exchange: Exchange) -> AsyncIterator[str | bytes]:
    """For each uploaded file, its path and then its content in pieces."""
    head = exchange.head
    path = head.query.get("path")
    content = _decoded_body(exchange)
    if head.media_type == OCTET_STREAM:
        yield _required_path(path)
        async for data in content:
            yield data
    elif head.media_type == "multipart/form-data":
        async for item in _form_files(content, MultipartParser(head.headers["content-type"]), path):
            yield item
    else:
        raise InvalidRequest(f"upload as multipart/form-data or {OCTET_STREAM}, not {head.media_type!r}")


async def _form_files(
    content: AsyncIterator[bytes], parser: MultipartParser, only_path: str | None
) -> AsyncIterator[str | bytes]:
    in_file = had_file = False
    async for data in content:
        for item in parser.feed(data):
            if not isinstance(item, Part):
                if in_file:
                    yield item
            elif in_file := item.name == "file":
                if only_path and had_file:
                    raise InvalidRequest("the path parameter cannot name more than one file")
                had_file = True
                yield _required_path(only_path or item.filename)
    parser.finish()


def _decoded_body(exchange: Exchange) -> AsyncIterator[bytes]:
    """Not itself a generator, so that an unknown encoding is refused before any file is truncated."""
    encoding = exchange.head.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise InvalidRequest(f"Content-Encoding must be gzip or identity, not {encoding!r}")
    return _gunzipped(exchange) if encoding == "gzip" else _plain(exchange)


async def _plain(exchange: Exchange) -> AsyncIterator[bytes]:
    while data := await exchange.read():
        yield data


async def _gunzipped(exchange: Exchange) -> AsyncIterator[bytes]:
    gunzip = Gunzip()
    while data := await exchange.read():
        for piece in gunzip.feed(data):
            yield piece
    gunzip.finish()


class _Writer:
    """Writes one file after another, in place, so that links to it and its mode survive. It blocks."""

    def __init__(self, account: Account, metadata: dict[str, str]) -> None:
        self._account = account
        self._metadata = metadata
        self._fd: int | None = None
        self.paths: list[str] = []

    def open(self, name: str) -> None:
        self.close()
        if name.endswith("/"):
            raise InvalidRequest(f"cannot write {name!r}: the path names a directory")
        if len(self.paths) == MAX_FILES_PER_UPLOAD:
            raise InvalidRequest(f"one upload can hold at most {MAX_FILES_PER_UPLOAD} files")
        path = self._account.resolve(name)
        self.paths.append(path)
        with explaining("write", path):
            make_directories(os.path.dirname(path), self._account)
            self._fd = open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            # Even a chown that changes nothing clears the setuid bit.
            if os.fstat(self._fd).st_uid != self._account.uid:
                os.fchown(self._fd, self._account.uid, self._account.gid)
            replace_metadata(self._fd, self._metadata)

    def write(self, data: bytes) -> None:
        assert self._fd is not None, "a path comes before its content"
        rest = memoryview(data)
        with explaining("write", self.paths[-1]):
            while rest:
                rest = rest[os.write(self._fd, rest) :]

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with explaining("write", self.paths[-1]):
                os.close(fd)


def _open_and_read(path: str) -> tuple[BufferedReader, bytes]:
    with ExitStack() as undo:
        file = undo.enter_context(open(open_regular(path, os.O_RDONLY), "rb"))
        # None comes from the few files in /proc that would rather wait than end.
        block = file.read(BLOCK_BYTES) or b""
        undo.pop_all()
        return file, block


def _account(exchange: Exchange, sandbox: Sandbox) -> Account:
    return find_account(exchange.head.query.get("username") or sandbox.default_user)


def _required_path(path: str | None) -> str:
    if not path:
        raise InvalidRequest("the request names no path")
    return path
