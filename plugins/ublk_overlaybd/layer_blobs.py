"""Imports layers from blobs, and exports them as blobs. Every call blocks."""

import errno
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from agentenv_host.plugin.blobs import Blob, FileBlob
from agentenv_host.plugin.errors import SourceError
from agentenv_host.plugin.storage import Layer
from agentenv_plugins.ublk_overlaybd import lsmt, packing
from agentenv_plugins.ublk_overlaybd.engine import BLOCK_BYTES
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from agentenv_plugins.ublk_overlaybd.remote_layer import RemoteLayer


def import_layer(store: LayerStore, layer_id: str, blob: Blob) -> Layer:
    """A blob with an address becomes a remote layer, fetched lazily. Any other is unpacked into the store."""
    try:
        if not blob.address:
            for _ in blob.chunks():  # checks the digest
                pass
        contents = packing.examine(blob.read, blob.size)
        if contents.info.virtual_bytes % BLOCK_BYTES:
            raise ValueError(f"its disk is not a multiple of {BLOCK_BYTES} bytes")
        if blob.address:
            return store.put(layer_id, [RemoteLayer(blob.address, contents).encode()], remote=True)
        size = contents.packing.lsmt_bytes
        if size > shutil.disk_usage(store.folder).free - store.reserve_bytes:
            raise OSError(errno.ENOSPC, f"it unpacks to {size >> 20} MiB, which is more than is free")
        return store.put(layer_id, contents.packing.pieces(blob.read, 0, size), remote=False)
    except ValueError as error:
        raise SourceError(f"cannot use the layer {blob.digest}: {error}") from error


def export_layer(store: LayerStore, layer_id: str, scratch: BinaryIO) -> Blob:
    """Returns a remote layer's own blob, or packs a local layer into `scratch`."""
    if remote := store.remote(layer_id):
        return remote.address.open()
    with _in_disk_order(store, layer_id) as pieces:
        packing.pack(pieces, scratch)
    scratch.seek(0)
    digest = hashlib.file_digest(scratch, "sha256").hexdigest()  # type: ignore[call-overload]
    return FileBlob(scratch.fileno(), 0, os.fstat(scratch.fileno()).st_size, f"sha256:{digest}")


@contextmanager
def _in_disk_order(store: LayerStore, layer_id: str) -> Iterator[Iterator[bytes]]:
    """Rewrites the layer with its blocks in disk order.

    That leaves out discarded blocks, which may hold deleted files, and lets a lazy reader find a file in few chunks.
    The header names no parent: after a merge that would be wrong, and upstream checks only a parent that is named.
    """
    stack = store.stack([layer_id])
    with tempfile.TemporaryFile(dir=store.folder) as file:
        index = stack.write_merged(file, store.reserve_bytes)
        info = lsmt.LayerInfo(str(uuid.UUID(layer_id)), lsmt.NO_PARENT, stack.size)
        info = info.sealed(index.entries, index.data_end)

        def pieces() -> Iterator[bytes]:
            yield lsmt.encode_header(info)
            file.seek(lsmt.HEADER_BYTES)
            yield from iter(lambda: file.read(packing.PIECE_BYTES), b"")
            yield lsmt.encode_tail(info, index.entries)

        yield pieces()
