"""Imports layers from blobs, and exports them as blobs. Every call blocks."""

import errno
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

from agentenv_host.plugin.blobs import Blob, FileBlob
from agentenv_host.plugin.errors import SourceError
from agentenv_host.plugin.storage import Layer
from agentenv_plugins.ublk_overlaybd import chunk_digests, lsmt, packing
from agentenv_plugins.ublk_overlaybd.chunk_digests import ChunkDigests, SharedTail
from agentenv_plugins.ublk_overlaybd.engine import BLOCK_BYTES
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from agentenv_plugins.ublk_overlaybd.remote_layer import RemoteLayer
from agentenv_plugins.ublk_overlaybd.sealed_layer import SealedLayer


def import_layer(store: LayerStore, layer_id: str, blob: Blob, shared_tail: SharedTail | None = None) -> Layer:
    """A blob with an address becomes a remote layer, fetched lazily. Any other is unpacked into the store."""
    try:
        if not blob.address:
            for _ in blob.chunks():  # checks the digest
                pass
        contents, digests = _examine(blob, shared_tail)
        if contents.info.virtual_bytes % BLOCK_BYTES:
            raise ValueError(f"its disk is not a multiple of {BLOCK_BYTES} bytes")
        if blob.address:
            return store.write_stub(layer_id, RemoteLayer(blob.address, contents, digests))
        size = contents.packing.lsmt_bytes
        if size > shutil.disk_usage(store.folder).free - store.reserve_bytes:
            raise OSError(errno.ENOSPC, f"it unpacks to {size >> 20} MiB, which is more than is free")
        SealedLayer(partial(contents.packing.read, blob.read), size).check_all()  # a copy of some home's file
        data = contents.packing.pieces(blob.read, lsmt.HEADER_BYTES, contents.index.data_end - lsmt.HEADER_BYTES)
        return store.write_imported(layer_id, contents.info, contents.index, data)
    except ValueError as error:
        raise SourceError(f"cannot use the layer {blob.digest}: {error}") from error


def _has_room_for_digests(blob: Blob, how: packing.Packing) -> bool:
    return blob.size - how.end >= chunk_digests.encoded_list_bytes(how.lsmt_bytes)


def _examine(blob: Blob, shared_tail: SharedTail | None) -> tuple[packing.Contents, ChunkDigests | None]:
    if blob.index_digest is None:
        # As from the snapshot store. Its list comes straight from the origin, and so shows up any peer that lies.
        contents, listed = packing.examine(blob.read, blob.size), None
        if _has_room_for_digests(blob, contents.packing):
            listed = chunk_digests.find_list(blob.read, blob.size, contents.packing.lsmt_bytes)
        return contents, ChunkDigests(None, listed) if listed else None
    read = chunk_digests.checked_ends(blob.read, blob.size, blob.index_digest, shared_tail)
    contents = packing.examine(read, blob.size)
    if (listed := chunk_digests.find_list(read, blob.size, contents.packing.lsmt_bytes)) is None:
        raise ValueError("it has an index digest, but no digests of chunks")
    return contents, ChunkDigests(blob.index_digest, listed)


def export_layer(store: LayerStore, layer_id: str, scratch: BinaryIO) -> Blob:
    """Packs a local layer into `scratch`. A remote layer keeps its own bytes."""
    if remote := store.remote(layer_id):
        return _export_remote(remote, scratch)
    with _in_disk_order(store, layer_id) as (info, pieces):
        how = packing.pack(pieces, scratch)
    return _blob_of(scratch, how, info)


def _export_remote(remote: RemoteLayer, scratch: BinaryIO) -> Blob:
    blob, how = remote.address.open(), remote.contents.packing
    if remote.digests and remote.digests.index_digest:
        blob.index_digest = remote.digests.index_digest
    elif _has_room_for_digests(blob, how):
        # It came without a manifest's word for its list, as from the snapshot store. Only its whole digest can vouch.
        scratch.writelines(blob.chunks())
        scratch.flush()
        return _blob_of(scratch, how, remote.contents.info, blob.digest)
    return blob


def _blob_of(file: BinaryIO, how: packing.Packing, info: lsmt.LayerInfo, digest: str | None = None) -> Blob:
    file.seek(0)
    digest = digest or f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"  # type: ignore[call-overload]
    blob = FileBlob(file.fileno(), 0, os.fstat(file.fileno()).st_size, digest)
    if chunk_digests.find_list(blob.read, blob.size, how.lsmt_bytes):
        index_start, _ = how.stored_range(info.index_offset, 0)
        blob.index_digest = chunk_digests.make_index_digest(blob.read, blob.size, index_start)
    return blob


@contextmanager
def _in_disk_order(store: LayerStore, layer_id: str) -> Iterator[tuple[lsmt.LayerInfo, Iterator[bytes]]]:
    """Rewrites the layer with its blocks in disk order.

    That leaves out discarded blocks, which may hold deleted files, and lets a lazy reader find a file in few chunks.
    The header names no parent: after a merge that would be wrong, and upstream checks only a parent that is named.
    """
    stack = store.stack([layer_id])
    with tempfile.TemporaryFile(dir=store.folder) as file:
        index = store.copy_data(stack, file)
        info = lsmt.LayerInfo(str(uuid.UUID(layer_id)), lsmt.NO_PARENT, stack.size)
        info = info.sealed(index.entries, index.data_end)

        def pieces() -> Iterator[bytes]:
            yield lsmt.encode_header(info)
            file.seek(lsmt.HEADER_BYTES)
            yield from iter(lambda: file.read(packing.PIECE_BYTES), b"")
            yield lsmt.encode_tail(info, index.entries)

        yield info, pieces()
