"""libnftables' JSON interface. Every call blocks, and acts on the calling thread's network namespace."""

import ctypes
import functools
import json
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from agentenv_host.plugin.errors import HostError
from agentenv_plugins.netns.statements import Json

LIBRARY = "libnftables.so.1"
_OUTPUT_JSON = 1 << 4  # also makes it read JSON
_CLOSE_RANGE_UNSHARE = 2
_lock = threading.Lock()  # the library has global state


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


def run(commands: Sequence[Json], *, never_lists: bool = False) -> bytes:
    """Applies the commands atomically, in one transaction.

    The library calls select(), which aborts the process at a descriptor above 1023, and a few hundred sandboxes use up
    the lower ones. So it runs in a thread that has a descriptor table of its own.

    Closing its socket after a change waits out an RCU grace period: tens of milliseconds. A process that `never_lists`
    need not wait for that, since the only global that the close touches is a cache that a listing fills.
    """
    library, request, outcome = _library(), json.dumps({"nftables": commands}).encode(), Future[bytes]()

    def work() -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a handler would write to a descriptor
            _use_own_descriptor_table()
            with ExitStack() as later, _lock, ExitStack() as now:
                context = library.nft_ctx_new(0)
                (later if never_lists else now).callback(library.nft_ctx_free, context)
                outcome.set_result(_run_in(context, request))
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=work, daemon=True)).start()  # in the calling thread's namespace
    if not never_lists:
        thread.join()
    return outcome.result()


def _use_own_descriptor_table() -> None:
    """The calling thread keeps only the standard three. It must end without touching an event loop."""
    if ctypes.CDLL(None, use_errno=True).close_range(3, -1, _CLOSE_RANGE_UNSHARE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run_in(context: int, request: bytes) -> bytes:
    library = _library()
    library.nft_ctx_output_set_flags(context, _OUTPUT_JSON)
    library.nft_ctx_buffer_output(context)
    library.nft_ctx_buffer_error(context)
    if library.nft_run_cmd_from_buffer(context, request):
        reason = library.nft_ctx_get_error_buffer(context).decode(errors="replace").strip()
        hint = "the kernel needs nf_tables, with NAT, reject, limit, log and connlimit"
        raise HostError(f"nftables refused: {reason[:200]!r}", hint=hint)
    return bytes(library.nft_ctx_get_output_buffer(context))


def find(kind: str, within: Json) -> list[dict[str, Any]]:
    """The objects of one kind in a listing, such as the "rule"s of {"chain": ...}."""
    return [entry[kind] for entry in json.loads(run([{"list": within}]))["nftables"] if kind in entry]
