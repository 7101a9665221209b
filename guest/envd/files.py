"""`GET /files` and `POST /files`.

As in E2B, these act with root's rights. The user only decides where relative paths start and who owns
what is written.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from io import BufferedReader

from .accounts import Account, find_account
from .control import Sandbox
from .directories import make_directories
from .entries import as_unicode
from .errors import InvalidRequest, explaining
from .gunzip import GZIP_FORMAT, Gunzip
from .http_server import Exchange, chunk
from .http_wire import Head, SizedBody
from .lent_socket import BLOCK_BYTES, LentSocket, lend
from .metadata import metadata_in, replace_metadata
from .multipart import MultipartParser, Part
from .regular_files import open_regular
from .worker import Worker, in_thread

MAX_FILES_PER_UPLOAD = 10_000
OCTET_STREAM = "application/octet-stream"
FORM = "multipart/form-data"

Piece = bytes | memoryview


async def download(exchange: Exchange, sandbox: Sandbox) -> None:
    path = _account(exchange, sandbox).resolve(_required_path(exchange.head.query.get("path")))
    with Worker() as worker, explaining("read", path):
        file, block, size_bytes = await worker.run(_open_and_read, path)
        worker.on_exit(file.close)
        # HTTP libraries offer a list of encodings unasked. Only a client that names gzip alone wants it enough
        # to spend the guest's CPU on it.
        if exchange.head.headers.get("accept-encoding", "").lower() == "gzip":
            exchange.start_stream(OCTET_STREAM, b"", encoding="gzip")
            await lend(exchange, worker, partial(_send_gzipped, file, block))
            exchange.end_stream(b"")
        # Files in /proc and /sys misstate their size, as nothing or a page, so only reading shows it.
        elif len(block) < BLOCK_BYTES:
            exchange.reply(200, OCTET_STREAM, block)
        elif size_bytes < len(block):
            exchange.start_stream(OCTET_STREAM, block)
            await lend(exchange, worker, partial(_send_in_chunks, file))
            exchange.end_stream(b"")
        else:
            exchange.start_sized(OCTET_STREAM, size_bytes, block)
            await lend(exchange, worker, lambda client: client.send_file(file.fileno(), len(block), size_bytes))


def _send_in_chunks(file: BufferedReader, client: LentSocket) -> None:
    while block := file.read(BLOCK_BYTES):
        client.send(chunk(block))


def _send_gzipped(file: BufferedReader, block: bytes, client: LentSocket) -> None:
    packer = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=GZIP_FORMAT)
    while block:
        client.send(chunk(packer.compress(block)))
        block = file.read(BLOCK_BYTES)
    client.send(chunk(packer.flush()))


async def upload(exchange: Exchange, sandbox: Sandbox) -> None:
    head, metadata = exchange.head, metadata_in(exchange.head.headers)
    writer = _Writer(_account(exchange, sandbox), metadata)
    if head.media_type not in (OCTET_STREAM, FORM):
        raise InvalidRequest(f"upload as {FORM} or {OCTET_STREAM}, not {head.media_type!r}")
    if (encoding := head.headers.get("content-encoding", "identity").lower()) not in ("identity", "gzip"):
        raise InvalidRequest(f"Content-Encoding must be gzip or identity, not {encoding!r}")

    def store(body: Iterable[Piece]) -> None:
        # Closed before the reply, or a program that was just uploaded could still be too busy to run.
        with closing(writer):
            _write_files(head, _gunzipped(body) if encoding == "gzip" else body, writer)

    if isinstance(exchange.body, SizedBody) and exchange.body.left_bytes <= BLOCK_BYTES:
        await in_thread(store, [memoryview(await exchange.read_all())])
    else:
        exchange.ask_for_body()
        with Worker() as worker:
            await lend(exchange, worker, lambda client: store(client.body()))
    if not writer.paths:
        raise InvalidRequest("the form has no field named 'file'")
    alike = {"type": "file", "metadata": metadata} if metadata else {"type": "file"}
    entries = [{"name": os.path.basename(path), "path": path, **alike} for path in map(as_unicode, writer.paths)]
    exchange.reply_json(200, entries)


def _write_files(head: Head, content: Iterable[Piece], writer: "_Writer") -> None:
    only_path = head.query.get("path")
    if head.media_type == OCTET_STREAM:
        writer.open(_required_path(only_path))
        for data in content:
            writer.write(data)
        return
    parser, in_file = MultipartParser(head.headers["content-type"]), False
    for data in content:
        for item in parser.feed(data):
            if not isinstance(item, Part):
                if in_file:
                    writer.write(item)
            elif in_file := item.name == "file":
                if only_path and writer.paths:
                    raise InvalidRequest("the path parameter cannot name more than one file")
                writer.open(_required_path(only_path or item.filename))
    parser.finish()


def _gunzipped(body: Iterable[Piece]) -> Iterator[bytes]:
    gunzip = Gunzip()
    for data in body:
        yield from gunzip.feed(data)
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

    def write(self, data: Piece | bytearray) -> None:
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


def _open_and_read(path: str) -> tuple[BufferedReader, bytes, int]:
    with ExitStack() as undo:
        file = undo.enter_context(open(open_regular(path, os.O_RDONLY), "rb"))
        # None comes from the few files in /proc that would rather wait than end.
        block = file.read(BLOCK_BYTES) or b""
        size_bytes = os.fstat(file.fileno()).st_size
        undo.pop_all()
        return file, block, size_bytes


def _account(exchange: Exchange, sandbox: Sandbox) -> Account:
    return find_account(exchange.head.query.get("username") or sandbox.default_user)


def _required_path(path: str | None) -> str:
    if not path:
        raise InvalidRequest("the request names no path")
    return path
