"""libnftables' JSON interface. Every call blocks, and acts on the calling thread's network namespace."""

import ctypes
import functools
import json
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from agentenv_host.plugin.errors import HostError
from agentenv_plugins.netns.statements import Json

LIBRARY = "libnftables.so.1"
_OUTPUT_JSON = 1 << 4  # also makes it read JSON
_lock = threading.RLock()  # the library has global state


@functools.cache
def _library() -> ctypes.CDLL:
    library, context = ctypes.CDLL(LIBRARY), ctypes.c_void_p
    for name, result, arguments in (
        ("nft_ctx_new", context, [ctypes.c_uint32]),
        ("nft_ctx_free", None, [context]),
        ("nft_ctx_output_set_flags", None, [context, ctypes.c_uint]),
        ("nft_ctx_buffer_output", ctypes.c_int, [context]),
        ("nft_ctx_buffer_error", ctypes.c_int, [context]),
        ("nft_ctx_get_output_buffer", ctypes.c_char_p, [context]),
        ("nft_ctx_get_error_buffer", ctypes.c_char_p, [context]),
        ("nft_run_cmd_from_buffer", ctypes.c_int, [context, ctypes.c_char_p]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def is_installed() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


class Session:
    """A libnftables context, bound to the namespace that it is created in, whichever thread uses it."""

    def __init__(self) -> None:
        library = _library()
        with _lock:
            self._context = library.nft_ctx_new(0)
            library.nft_ctx_output_set_flags(self._context, _OUTPUT_JSON)
            library.nft_ctx_buffer_output(self._context)
            library.nft_ctx_buffer_error(self._context)

    def run(self, commands: Sequence[Json]) -> bytes:
        """Applies the commands atomically, in one transaction."""
        library, request = _library(), json.dumps({"nftables": commands}).encode()
        with _lock:
            if library.nft_run_cmd_from_buffer(self._context, request):
                reason = library.nft_ctx_get_error_buffer(self._context).decode(errors="replace").strip()
                hint = "the kernel needs nf_tables, with NAT, reject, limit and connlimit"
                raise HostError(f"nftables refused: {reason[:200]!r}", hint=hint)
            return bytes(library.nft_ctx_get_output_buffer(self._context))

    def close(self) -> None:
        """After a change, the kernel makes this wait out an RCU grace period: tens of milliseconds.

        So it takes no lock. The only global that it touches is a cache of link indexes, which only a listing
        fills; a process that lists must go through `run`.
        """
        _library().nft_ctx_free(self._context)


def run(commands: Sequence[Json]) -> bytes:
    with _lock, closing(Session()) as session:
        return session.run(commands)


def find(kind: str, within: Json) -> list[dict[str, Any]]:
    """The objects of one kind in a listing, such as the "rule"s of {"chain": ...}."""
    return [entry[kind] for entry in json.loads(run([{"list": within}]))["nftables"] if kind in entry]
