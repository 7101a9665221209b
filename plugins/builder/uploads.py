"""The tars that clients upload for COPY steps, by the hash that they name. An unused one goes after an hour."""

import asyncio
import errno
import hmac
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from agentenv_host.plugin.callers import scoped
from agentenv_host.plugin.errors import InvalidError, host_failure
from agentenv_host.plugin.periodic import repeat

KEPT_S = 3600
CHUNK_BYTES = 1 << 20
RESERVE_BYTES = 256 << 20
"""Left free for the disks of running guests."""


class Uploads:
    """A hash is only the client's word, so each team has uploads of its own."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._users = Counter[str]()
        self._secret = os.urandom(32)
        folder.mkdir(exist_ok=True)

    def permit(self, name: str, until: str = "") -> str:
        """Lets its bearer upload under that name for an hour, or until the agent restarts."""
        until = until or str(int(time.time()) + KEPT_S)
        return f"{until}-{hmac.new(self._secret, f'{until} {name}'.encode(errors='replace'), 'sha256').hexdigest()}"

    def permits(self, name: str, permit: str) -> bool:
        until = permit.partition("-")[0]
        genuine = hmac.compare_digest(
            permit.encode(errors="replace"), self.permit(name, until).encode(errors="replace")
        )
        return genuine and int(until) > time.time()

    def has(self, name: str) -> bool:
        """One that it has stays for another hour."""
        try:
            os.utime(self._folder / scoped(name))
        except FileNotFoundError:
            return False
        return True

    async def spool(self, chunks: AsyncIterable[bytes]) -> BinaryIO:
        """Into a file without a name, so that a broken upload leaves nothing."""
        with host_failure("store the upload"), ExitStack() as undo:
            file = undo.enter_context(open(os.open(self._folder, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b"))  # noqa: ASYNC230
            async for chunk in chunks:
                if file.tell() + len(chunk) > self._limit_bytes:
                    message = f"an upload may have at most {self._limit_bytes >> 20} MiB"
                    raise InvalidError(message, hint="see templates.disk_gib")
                await asyncio.to_thread(self._append, file, chunk)
            await asyncio.to_thread(_make_durable, file)
            undo.pop_all()
        return file

    async def put(self, name: str, chunks: AsyncIterable[bytes]) -> None:
        """A build may be about to read an earlier upload of that name, so the name is never without a file."""
        with await self.spool(chunks) as file, host_failure("store the upload"):
            draft, folder_fd = f".{uuid.uuid4()}", os.open(self._folder, os.O_RDONLY)
            try:  # only with a folder's descriptor does Python let the kernel follow the link
                os.link(f"/proc/self/fd/{file.fileno()}", draft, dst_dir_fd=folder_fd)
            finally:
                os.close(folder_fd)
            (self._folder / draft).replace(self._folder / scoped(name))

    def chunks(self, name: str) -> Iterator[bytes]:
        path = self._folder / scoped(name)  # now, since the thread that reads them has no caller

        def read() -> Iterator[bytes]:
            try:
                with path.open("rb") as file:
                    yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            except FileNotFoundError:
                raise InvalidError(f"the files with the hash {name} were not uploaded") from None

        return read()

    def keep(self, names: Iterable[str]) -> None:
        """Until as many calls of `release`."""
        self._users.update(map(scoped, names))

    def release(self, names: Iterable[str]) -> None:
        self._users -= Counter(map(scoped, names))

    def sweep(self, kept_s: float = KEPT_S) -> None:
        for path in self._folder.iterdir():
            if path.name not in self._users and time.time() - path.stat().st_mtime >= kept_s:
                path.unlink()

    async def sweep_forever(self) -> None:
        async def step() -> float:
            self.sweep()
            return KEPT_S / 4

        await repeat("delete old uploads", step)

    def _append(self, file: BinaryIO, chunk: bytes) -> None:
        if shutil.disk_usage(self._folder).free < RESERVE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.write(chunk)


def _make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
