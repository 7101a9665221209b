"""Nodes in one process, each with a real chunk cache and a real mirror on loopback."""

import asyncio
import functools
import uuid
from dataclasses import replace

from agentenv_plugins.mirror.files import Files, Setup
from agentenv_plugins.mirror.identity import identity_from
from agentenv_plugins.mirror.node import _loop
from agentenv_plugins.mirror.ring import Ring
from agentenv_plugins.mirror.service import PeerMirror
from agentenv_plugins.ublk_overlaybd import layer_blobs
from agentenv_plugins.ublk_overlaybd.chunk_cache import ChunkCache
from agentenv_plugins.ublk_overlaybd.chunk_source import ChunkSource
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES, Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from agentenv_plugins.ublk_overlaybd.shared_indexes import SharedIndexes
from tests.hosts.host import TIMEOUT_SCALE
from tests.plugins.ublk_overlaybd.lazy_layers import CONTENT

WHOLE = len(CONTENT)
LONG_S = 30 * TIMEOUT_SCALE
identity = functools.cache(identity_from)
SECRET = b"known to all the nodes"


class Peer:
    def __init__(self, folder, node_id, secret=SECRET):
        folder.mkdir()
        self.id, self.folder, self.files = node_id, folder, Files(folder)
        self.cache, self.indexes = ChunkCache(folder / "chunks"), SharedIndexes()
        self.store = LayerStore(folder / "layers", folder / "live", chunks=self.cache)
        self.tamper = lambda chunk: chunk
        """It may change what this node sends of what it holds."""
        self.mirror = self.cache.mirror = PeerMirror(folder, self._held)
        self.setup = Setup(node_id, "127.0.0.1", 0, identity(secret), LONG_S, LONG_S)
        self.configure()

    def _held(self, key, number):
        chunk = self.cache.held(key, number) or self.indexes.held(key)
        return chunk and self.tamper(chunk)

    def configure(self, **changes):
        self.setup = replace(self.setup, **changes)
        self.files.write_setup(self.setup)
        self.mirror.refresh()

    @property
    def status(self):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _loop()).result()  # what was queued has then been counted
        self.mirror.refresh()
        return self.files.read_status()

    @property
    def url(self):
        return f"https://127.0.0.1:{self.status.port}"

    def stop(self):
        self.files.remove_setup()
        self.mirror.refresh()

    def pull(self, blob):
        shared_tail = functools.partial(self.indexes.fetch, self.mirror, blob.address, blob.index_digest)
        self.layer_id = layer_blobs.import_layer(self.store, str(uuid.uuid4()), blob, shared_tail).id
        self.disk = Disk(self.store.stack([self.layer_id]))
        return self

    @property
    def key(self):
        return ChunkSource(self.layer_id, self.store.remote(self.layer_id), bytearray()).key

    def reads_right(self, offset=0, length=WHOLE):
        return self.disk.read(offset, length) == CONTENT[offset : offset + length]

    def touches(self, *chunks):
        return all(self.reads_right(chunk * CHUNK_BYTES, 1) for chunk in chunks)


def introduce(peers):
    urls = {peer.id: peer.url for peer in peers}
    for peer in peers:
        peer.configure(peers={node_id: url for node_id, url in urls.items() if node_id != peer.id})
        assert peer.status.peers == len(peers) - 1


def by_rank(peers, span=0):
    """The tracker of that span of their layer first."""
    by_id = {peer.id: peer for peer in peers}
    return [by_id[node_id] for node_id in Ring(by_id).trackers(peers[0].key, span)]
