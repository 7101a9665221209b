"""The suite for snapshot stores. Each test needs an empty one."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from agentenv_host.plugin.errors import AgentenvError, SourceError
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.testing.provider import ProviderSuite

MIB = 1 << 20


class StoreSuite(ProviderSuite[SnapshotStore]):
    large_mib = 40
    """Enough to be sent in several parts."""

    async def test_each_change_is_seen_at_once(self, provider: SnapshotStore) -> None:
        def seen() -> tuple[object, ...]:
            return provider.has("pins/a/b"), provider.get("pins/a/b"), provider.keys("pins/a")

        provider.put("pins/a-2/b", [b"in another folder"])
        for content in (b"", b"first", b"second"):
            provider.put("pins/a/b", [content])
            assert seen() == (True, content, ["pins/a/b"])
        assert sorted(provider.keys("pins")) == ["pins/a-2/b", "pins/a/b"]
        for _ in range(2):
            provider.delete("pins/a/b")
            assert seen() == (False, None, [])

    @pytest.mark.parametrize("is_large", [False, True])
    async def test_a_put_whose_source_fails_leaves_nothing(self, provider: SnapshotStore, is_large: bool) -> None:
        def chunks() -> Iterator[bytes]:
            yield from [bytes(MIB)] * (self.large_mib if is_large else 1)
            assert not provider.has("layers/a")
            raise SourceError("the wrong digest")

        with pytest.raises(SourceError, match="the wrong digest"):
            provider.put("layers/a", chunks())
        assert (provider.has("layers/a"), provider.keys("layers")) == (False, [])

    async def test_a_blob_is_read_in_ranges_also_through_its_address(self, provider: SnapshotStore) -> None:
        content = os.urandom(self.large_mib * MIB + 1)
        provider.put("layers/a", (content[at : at + MIB] for at in range(0, len(content), MIB)))
        blob = provider.blob("layers/a", f"sha256:{hashlib.sha256(content).hexdigest()}", len(content))
        assert blob.address
        for each in (blob, replace(blob.address, location=json.loads(json.dumps(blob.address.location))).open()):
            assert [each.read(at, 3) for at in (0, 70_001)] == [content[:3], content[70_001:70_004]]
        assert b"".join(blob.chunks()) == content
        provider.delete("layers/a")
        with pytest.raises(AgentenvError):
            blob.read(0, 1)

    async def test_threads_put_and_delete_in_one_folder(self, provider: SnapshotStore) -> None:
        def come_and_go(key: str) -> bool:
            provider.put(key, ())
            is_listed = key in provider.keys("pins/a")
            provider.delete(key)
            return is_listed

        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(come_and_go, (f"pins/a/{number}" for number in range(100))))
