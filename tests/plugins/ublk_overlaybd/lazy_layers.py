"""A layer that is pushed to a real registry, and nodes that read it through the engine."""

import random
import uuid

from agentenv_host.plugin.images import ImageConfig, Pushed
from agentenv_plugins.ublk_overlaybd import layer_blobs, zfile
from agentenv_plugins.ublk_overlaybd.chunk_cache import ChunkCache
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES, Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore

CONTENT = random.Random(1).randbytes(32 * CHUNK_BYTES)


def pack(folder, scratch):
    """Its digest is new each time, so nothing that another test left in the registry applies to it."""
    store = LayerStore(folder / "origin", folder / "live")
    (folder / "image").write_bytes(CONTENT)
    with (folder / "image").open("rb") as image:
        return layer_blobs.export_layer(store, store.write_difference(str(uuid.uuid4()), image, []).id, scratch)


def push(source, name, blob):
    """Returns the blob as a pull finds it."""
    source.push_blob(name, blob)
    source.push_image(name, ImageConfig(), [Pushed("overlaybd", blob.digest, blob.size, blob.index_digest)])
    return source.fetch(name, None).layers[0].blob


def forge(exchange):
    """Replaces the first block of a range of random data with another that has a good checksum."""
    block = zfile.encode_block(random.Random("forged").randbytes(4096))
    exchange.body = block + exchange.body[len(block) :]


class Reader:
    def __init__(self, folder, blob):
        self.folder = folder
        self.id = layer_blobs.import_layer(LayerStore(folder / "layers", folder / "live"), str(uuid.uuid4()), blob).id
        self.restart()

    def restart(self):
        self.cache = ChunkCache(self.folder / "chunks")
        self.store = LayerStore(self.folder / "layers", self.folder / "live", chunks=self.cache)
        self.disk = Disk(self.store.stack([self.id]))

    def reads_right(self, offset, length):
        return self.disk.read(offset, length) == CONTENT[offset : offset + length]

    def touches(self, *chunks):
        return all(self.reads_right(chunk * CHUNK_BYTES, 1) for chunk in chunks)

    def cached(self):
        return {int(path.name) for path in self.folder.glob("chunks/*/*")}
