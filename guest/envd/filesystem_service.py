"""The `filesystem.Filesystem` service, apart from watches. Like `/files`, it acts with root's rights."""

import json
import os
from collections.abc import Callable

from . import directories
from .accounts import Account, find_account
from .connect import Call, Handler, unary
from .entries import Describer
from .errors import Code, InvalidRequest, RequestError, explaining
from .messages import Message
from .worker import in_thread

MAX_LISTING_BYTES = 16 * 1024 * 1024


def handlers() -> dict[str, Handler]:
    return {
        "/filesystem.Filesystem/Stat": _blocking(_stat),
        "/filesystem.Filesystem/MakeDir": _blocking(_make_dir),
        "/filesystem.Filesystem/Move": _blocking(_move),
        "/filesystem.Filesystem/Remove": _blocking(_remove),
        "/filesystem.Filesystem/ListDir": _blocking(_list_dir),
    }


def _blocking(method: Callable[[Message, Account], object]) -> Handler:
    async def call_in_thread(call: Call) -> object:
        return await in_thread(method, call.request, find_account(call.user))

    return unary(call_in_thread)


def _stat(request: Message, account: Account) -> object:
    path = account.resolve(request.optional("path", str) or "")
    with explaining("stat", path):
        try:
            return {"entry": Describer().describe(path)}
        except NotADirectoryError:
            # `exists` is false only for this code.
            raise RequestError(Code.NOT_FOUND, f"cannot stat {path!r}: a parent is not a directory") from None


def _make_dir(request: Message, account: Account) -> object:
    path = account.resolve(request.required("path", str))
    if os.path.isdir(path):
        raise RequestError(Code.ALREADY_EXISTS, f"the directory {path!r} already exists")
    if os.path.lexists(path):
        raise InvalidRequest(f"{path!r} already exists and is not a directory")
    with explaining("make the directory", path):
        directories.make_directories(path, account)
        return {"entry": Describer().describe(path)}


def _move(request: Message, account: Account) -> object:
    source = account.resolve(request.required("source", str))
    destination = account.resolve(request.required("destination", str))
    with explaining(f"move {source!r} to", destination):
        os.lstat(source)  # Make no directories for a move that cannot happen.
        directories.make_directories(os.path.dirname(destination), account)
        os.rename(source, destination)
        return {"entry": Describer().describe(destination)}


def _remove(request: Message, account: Account) -> object:
    path = account.resolve(request.required("path", str))
    with explaining("remove", path):
        directories.remove(path)
    return {}


def _list_dir(request: Message, account: Account) -> object:
    top = account.resolve(request.optional("path", str) or "")
    depth = request.optional("depth", int) or 1
    if depth < 1:
        raise InvalidRequest("depth should be at least 1")
    describer = Describer()
    # Encoded one by one, because entries take several times as much memory as their JSON.
    listing = bytearray()
    with explaining("list", top):
        for path in directories.walk(top, depth):
            try:
                listing += json.dumps(describer.describe(path), separators=(",", ":")).encode() + b","
            except FileNotFoundError:
                continue
            if len(listing) > MAX_LISTING_BYTES:
                raise RequestError(Code.FAILED_PRECONDITION, f"the listing is larger than {MAX_LISTING_BYTES} bytes")
    return b"".join((b'{"entries":[', memoryview(listing)[:-1], b"]}"))
