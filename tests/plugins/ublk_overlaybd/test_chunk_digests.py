"""What a manifest vouches for, against a registry that lies."""

import errno
import hashlib
import io
import json
import tarfile

import pytest

from agentenv_host.plugin.blobs import FileBlob
from agentenv_host.plugin.errors import SourceError
from agentenv_plugins.ublk_overlaybd import chunk_digests, layer_blobs
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES
from tests.images.oci import digest_of
from tests.plugins.ublk_overlaybd.lazy_layers import CONTENT, Reader, forge


def test_the_list_is_a_member_of_the_tar_with_the_sha256_of_each_256_kib(packed):
    with tarfile.open(fileobj=io.BytesIO(b"".join(packed.chunks()))) as archive:
        assert archive.getnames() == ["overlaybd.commit", "agentenv.chunk-digests.1"]
        listed = archive.extractfile("agentenv.chunk-digests.1").read()
    assert len(listed) == 33 * 32
    assert listed[32:64] == hashlib.sha256(CONTENT[(256 << 10) - 4096 :][: 256 << 10]).digest()  # after the header


def test_a_pull_takes_two_small_requests(registry_proxy, blob, tmp_path):
    registry_proxy.passed.clear()
    Reader(tmp_path, blob)
    assert len(registry_proxy.passed) == 2
    assert registry_proxy.sent_bytes < 32 << 10


def test_a_forged_chunk_is_neither_served_nor_cached(registry_proxy, reader):
    reader.restart()
    registry_proxy.interfere = lambda exchange: exchange.gives_blob and forge(exchange)
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
        reader.touches(2)
    assert reader.cached() == set()
    registry_proxy.interfere = lambda _: None
    assert reader.reads_right(2 * CHUNK_BYTES - 4096, CHUNK_BYTES)


def test_a_forged_chunk_that_comes_with_another_fails_only_itself(registry_proxy, reader):
    def forge_the_second(exchange):
        first, exchange.body = exchange.body[: (half := len(exchange.body) // 2)], exchange.body[half:]
        forge(exchange)
        exchange.body = first + exchange.body

    assert reader.touches(1, 2)
    registry_proxy.interfere = forge_the_second
    assert reader.touches(3)
    assert reader.cached() == {1, 2, 3}
    assert registry_proxy.passed[-1][-1] > 2 * CHUNK_BYTES


def test_a_layer_without_an_index_digest_is_checked_by_its_own_list_and_stands_in_for_no_other(
    registry_proxy, push, packed, blob, tmp_path
):
    packed.index_digest = None
    reader = Reader(tmp_path, unchecked := push(packed))
    assert (unchecked.digest, unchecked.address.server != blob.address.server) == (blob.digest, True)
    registry_proxy.interfere = lambda exchange: exchange.gives_blob and forge(exchange)
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
        reader.touches(2)


def test_what_an_older_block_server_cached_unchecked_is_dropped(reader, tmp_path):
    (tmp_path / f"chunks/{reader.id}/1").write_bytes(bytes(CHUNK_BYTES))
    reader.restart()
    assert reader.reads_right(CHUNK_BYTES, 4096)


def test_an_older_block_server_can_open_the_stub(reader, tmp_path):
    """These are the conditions of the released one."""
    line, _, rest = (tmp_path / f"layers/{reader.id}.remote").read_bytes().partition(b"\n")
    fields = json.loads(line)
    assert (fields["format"], len(rest)) == (1, fields["offset_count"] * 8 + fields["info"]["entry_count"] * 16)
    assert set(fields["address"]) == {"reader", "server", "location", "digest", "size"}
    assert set(fields["address"]["location"]) == {
        *("registry", "repository", "plain_http", "docker_config", "username", "password"),
        *("timeout_s", "retries", "max_wait_s"),
    }


@pytest.mark.parametrize("request_number", [0, 1], ids=["head", "tail"])
def test_changed_indexes_fail_the_pull(registry_proxy, blob, tmp_path, request_number):
    def change_the_last_byte(exchange):
        if len(registry_proxy.passed) == request_number:
            exchange.body = exchange.body[:-1] + bytes([exchange.body[-1] ^ 1])

    registry_proxy.passed.clear()
    registry_proxy.interfere = change_the_last_byte
    with pytest.raises(SourceError, match="its indexes have the wrong digest"):
        Reader(tmp_path, blob)
    assert list(tmp_path.glob("layers/*")) == []


def test_a_hostile_index_digest_fails_the_pull(push, packed, tmp_path):
    hex_digits = packed.index_digest.rpartition(":")[2]
    complaints = {
        "junk": "malformed",
        f"2{packed.index_digest[1:]}": "newer version",
        f"1:0:sha256:{hex_digits}": "claims a tail",
        f"1:{packed.size + 1}:sha256:{hex_digits}": "claims a tail",
        chunk_digests.make_index_digest(packed.read, packed.size, packed.size - 1024): "does not cover",
    }
    for packed.index_digest, complaint in complaints.items():
        with pytest.raises(SourceError, match=complaint):
            Reader(tmp_path, push(packed))


def test_a_lazy_layer_is_pushed_on_with_its_index_digest_and_is_not_downloaded(registry_proxy, reader, packed):
    exported = layer_blobs.export_layer(reader.store, reader.id, io.BytesIO())
    assert (exported.digest, exported.index_digest, registry_proxy.passed) == (packed.digest, packed.index_digest, [])


def test_a_lazy_layer_that_came_without_its_index_digest_is_pushed_on_with_it(push, packed, tmp_path):
    index_digest, packed.index_digest = packed.index_digest, None
    reader = Reader(tmp_path, push(packed))
    with (tmp_path / "again").open("w+b") as scratch:
        exported = layer_blobs.export_layer(reader.store, reader.id, scratch)
    assert (exported.digest, exported.index_digest) == (packed.digest, index_digest)


def test_a_lazy_layer_without_a_list_is_pushed_on_as_it_is(registry_proxy, push, packed, tmp_path):
    content = b"".join(packed.chunks())
    content = content[: content.rindex(b"agentenv.chunk-digests.1")] + bytes(1024)
    (tmp_path / "old").write_bytes(content)
    with (tmp_path / "old").open("rb") as old:
        reader = Reader(tmp_path, push(FileBlob(old.fileno(), 0, len(content), digest_of(content))))
    registry_proxy.passed.clear()
    exported = layer_blobs.export_layer(reader.store, reader.id, io.BytesIO())
    assert (exported.digest, exported.index_digest, registry_proxy.passed) == (digest_of(content), None, [])
