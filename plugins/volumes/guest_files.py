"""The files of a volume, through the guest that is writing to it. All that the guest says is bounded and checked."""

import base64
import secrets
import stat
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from agentenv_host.plugin.errors import AgentenvError, ConflictError, InvalidError, NotFoundError, WorkloadError
from agentenv_host.plugin.file_tree import Attributes, FileTree, Status

AnswerT = TypeVar("AnswerT", bound=BaseModel)

PIECE_BYTES = 512 << 10
"""In base64 it fits in a request to another node."""
MAX_ENTRIES = 200_000
MAX_LIST_BYTES = 128 << 20
_ERRORS = {400: InvalidError, 403: InvalidError, 404: NotFoundError, 409: ConflictError, 507: InvalidError}


class _Done(BaseModel):
    model_config = ConfigDict(val_json_bytes="base64")


class _Piece(_Done):
    data: bytes


class _Page(_Done):
    entries: list[Status]
    more: bool


class _Refusal(_Done):
    message: str


class GuestFiles(FileTree):
    def __init__(self, call: Callable[[dict[str, Any]], Awaitable[tuple[int, bytes]]]) -> None:
        self._call = call

    async def status(self, path: str) -> Status:
        return await self._ask(Status, "find", path)

    async def entries(self, path: str, depth: int) -> list[Status]:
        found, pending, total_bytes = list[Status](), [(path.encode(), b"", depth)], 0
        while pending:
            folder, after, left = pending.pop()
            page = await self._ask(_Page, "list", path, folder=_encoded(folder), after=_encoded(after))
            found += page.entries
            total_bytes += sum(len(each.path) + len(each.target) for each in page.entries)
            if len(found) > MAX_ENTRIES or total_bytes > MAX_LIST_BYTES:
                raise WorkloadError(f"the answer has over {MAX_ENTRIES} paths, or is too long", hint="ask for less")
            pending += [(each.path, b"", left - 1) for each in page.entries if left > 1 and stat.S_ISDIR(each.mode)]
            if page.more and page.entries:
                pending.append((folder, page.entries[-1].path.rpartition(b"/")[2], left))
        return found

    async def read(self, path: str) -> AsyncGenerator[bytes]:
        offset, is_whole = 0, False
        while not is_whole:
            data = (await self._ask(_Piece, "read", path, offset=offset, length=PIECE_BYTES)).data
            offset, is_whole = offset + len(data), len(data) < PIECE_BYTES
            yield data

    async def write(self, path: str, chunks: AsyncIterable[bytes], attributes: Attributes, *, force: bool) -> Status:
        draft, held, offset = f"/.agentenv-upload-{secrets.token_hex(8)}", bytearray(), 0
        fields = asdict(attributes) | {"force": force, "draft": draft}
        try:
            async for chunk in chunks:
                held += chunk
                while len(held) > PIECE_BYTES:
                    await self._ask(_Done, "write", path, offset=offset, data=_encoded(held[:PIECE_BYTES]), **fields)
                    del held[:PIECE_BYTES]
                    offset += PIECE_BYTES
            return await self._ask(Status, "write", path, offset=offset, data=_encoded(held), last=True, **fields)
        except BaseException:
            with suppress(AgentenvError):
                await self.remove(draft)
            raise

    async def make_directory(self, path: str, attributes: Attributes, *, force: bool) -> Status:
        return await self._ask(Status, "make_directory", path, force=force, **asdict(attributes))

    async def change(self, path: str, attributes: Attributes) -> Status:
        return await self._ask(Status, "change", path, **asdict(attributes))

    async def remove(self, path: str) -> None:
        await self._ask(_Done, "remove", path)

    async def _ask(self, model: type[AnswerT], action: str, path: str, **fields: object) -> AnswerT:
        status, content = await self._call({"action": action, "path": path, **fields})
        if status == 401:  # which is what an envd without the route says
            message = "the guest that is writing to the volume is too old to share it"
            raise ConflictError(message, hint="run agentenv setup, and create the sandbox anew")
        try:
            if status == 200:
                return model.model_validate_json(content)
            raise _ERRORS.get(status, WorkloadError)(_Refusal.model_validate_json(content).message[:1000])
        except ValidationError:
            raise WorkloadError("the guest that is writing to the volume has answered nonsense") from None


def _encoded(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()
