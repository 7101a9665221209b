"""The suite for block storage providers. It reads and writes their disks as a VMM would."""

import errno
import mmap
import os
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import pytest_asyncio

from agentenv_host.plugin import linux
from agentenv_host.plugin.blobs import FileBlob
from agentenv_host.plugin.errors import DamagedError, SourceError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.storage import Attachment, BlockStorage, Layer, Layers
from agentenv_host.testing.provider import ProviderSuite

BLOCK_BYTES = 4096
BLOCKS = 64
SLOTS = (0, 1, 2)

Blocks = Mapping[int, int]
"""From a block's number to the byte that fills it. In what is read back, blocks of zeros are left out."""
BASE: Blocks = {0: 1, 1: 2, 2: 3, BLOCKS - 1: 4}


class StorageSuite(ProviderSuite[BlockStorage]):
    @pytest_asyncio.fixture
    async def base(self, provider: BlockStorage, plugin_host: Host) -> AsyncIterator[Layers]:
        """A stack that holds BASE. Every slot is released after the test."""
        self._scratch = plugin_host.runtime
        yield (await self.write_layer(BASE, ()),)
        for slot in SLOTS:
            await self._latest.release(slot)

    async def write_layer(self, blocks: Blocks, parents: Layers, count: int = BLOCKS) -> Layer:
        with tempfile.TemporaryFile(dir=self._scratch) as image:
            image.truncate(count * BLOCK_BYTES)
            _write(image.fileno(), blocks)
            layer = await self._latest.write_layer(layer_id := str(uuid.uuid4()), image, parents)
        assert layer.id == layer_id
        return layer

    async def content(self, layers: Layers) -> Blocks:
        blocks = _read(await self._latest.attach_read_only(SLOTS[-1], layers))
        await self._latest.release(SLOTS[-1])
        return blocks

    async def test_two_stacks_are_the_same_outside_their_differing_ranges(
        self, provider: BlockStorage, base: Layers
    ) -> None:
        one = (*base, await self.write_layer({1: 0, 5: 5}, base))
        other = (*base, await self.write_layer({2: 9}, base, 2 * BLOCKS))
        ranges = await provider.differing_ranges(one, other)
        assert all(any(block * BLOCK_BYTES in each for each in ranges) for block in (1, 2, 5))
        assert not await provider.differing_ranges(one, one)
        files = [await provider.attach_file(0, layers) for layers in (one, other, other)]
        assert list(map(_read, files)) == [await self.content(layers) for layers in (one, other, other)]
        await provider.release(0)

    async def test_a_patch_makes_its_stack_of_the_layers_below(self, provider: BlockStorage, base: Layers) -> None:
        stack = (*base, await self.write_layer({1: 0, 5: 5, 6: 6}, base))
        stack = (*stack, await self.write_layer({6: 7, 9: 9}, stack))
        assert await provider.read_patch(stack[1:], 4 * BLOCK_BYTES - 1) is None
        if not (patch := await provider.read_patch(stack[1:], BLOCKS * BLOCK_BYTES)):
            pytest.skip("it makes no patches")
        numbers = [offset // BLOCK_BYTES for each in patch.ranges for offset in each[::BLOCK_BYTES]]
        assert numbers == [1, 5, 6, 9]
        assert patch.data == b"".join(bytes([fill]) * BLOCK_BYTES for fill in (0, 5, 7, 9))

    async def test_a_hole_is_unchanged_zeros_are_a_change_and_a_layer_may_grow(
        self, provider: BlockStorage, base: Layers
    ) -> None:
        stack = (*base, await self.write_layer({1: 0, 2: 9, BLOCKS: 8}, base, 2 * BLOCKS))
        assert await self.content(stack) == {0: 1, 2: 9, BLOCKS - 1: 4, BLOCKS: 8}
        assert await self.content(base) == BASE
        assert await provider.disk_bytes(base) == BLOCKS * BLOCK_BYTES
        assert await provider.disk_bytes(stack) == 2 * BLOCKS * BLOCK_BYTES

    async def test_the_zeros_of_a_capture_are_a_change_too(self, provider: BlockStorage, base: Layers) -> None:
        zeros = [range(block * BLOCK_BYTES, (block + 1) * BLOCK_BYTES) for block in (0, 2, BLOCKS - 1)]
        with tempfile.TemporaryFile(dir=self._scratch) as image:
            image.truncate(BLOCKS * BLOCK_BYTES)
            _write(image.fileno(), {3: 9})
            layer = await provider.write_memory(str(uuid.uuid4()), image, zeros, base)
        assert await self.content((*base, layer)) == {1: 2, 3: 9}

    async def test_a_merged_layer_stands_in_anywhere_in_a_stack(self, provider: BlockStorage, base: Layers) -> None:
        stack = base
        for changes in ({0: 0, 5: 5}, {5: 6, 6: 6}, {6: 7}):
            stack = (*stack, await self.write_layer(changes, stack))
        merged = await provider.merge_layers(str(uuid.uuid4()), stack[1:3])
        await provider.delete_layers([layer.id for layer in stack[1:3]])
        assert await self.content((*base, merged, stack[3])) == {1: 2, 2: 3, 5: 6, 6: 7, BLOCKS - 1: 4}

    async def test_each_disk_has_its_own_writes_until_it_is_released(
        self, provider: BlockStorage, base: Layers
    ) -> None:
        disks = [await provider.attach_disk(slot, drive, base) for slot, drive in ((0, 0), (0, 1), (1, 0))]
        for fill, disk in enumerate(disks, 10):
            with _opened(disk) as fd:
                _write(fd, {1: fill})
        await provider.trim_page_cache()
        assert [_read(disk) for disk in disks] == [{**BASE, 1: fill} for fill in (10, 11, 12)]
        assert not await provider.faults()

        for _ in range(2):
            await provider.release(0)
        assert await provider.detached_layers() == set(), "an unsealed layer was left"
        assert _read(disks[2]) == {**BASE, 1: 12}
        assert _read(await provider.attach_disk(0, 0, base)) == BASE

    async def test_a_prepared_slot_gets_the_disk_that_it_asks_for_or_leaves_nothing(
        self, provider: BlockStorage, base: Layers
    ) -> None:
        for slot, count in zip(SLOTS, (BLOCKS, 2 * BLOCKS, BLOCKS), strict=True):
            await provider.prepare_disk(slot, count * BLOCK_BYTES)
        for slot in (0, 1):
            with _opened(disk := await provider.attach_disk(slot, 0, base)) as fd:
                assert os.lseek(fd, 0, os.SEEK_END) == BLOCKS * BLOCK_BYTES
                _write(fd, {1: 10})
            assert _read(disk) == {**BASE, 1: 10}
        await provider.switch_disk(0, 0)
        sealed = await provider.seal_disk(0, 0)
        for slot in SLOTS:
            await provider.release(slot)
        assert await provider.detached_layers() == {layer.id for layer in (*base, *sealed)}
        assert await self.content((*base, *sealed)) == {**BASE, 1: 10}

    async def test_a_recycled_slot_has_nothing_of_its_last_disk(self, provider: BlockStorage, base: Layers) -> None:
        other = (await self.write_layer({5: 5}, ()),)
        with _opened(await provider.attach_disk(0, 0, base)) as fd:
            _write(fd, {1: 10, 7: 11})
        await provider.recycle(0, BLOCKS * BLOCK_BYTES)
        assert await provider.detached_layers() == {base[0].id, other[0].id}
        wanted = Attachment("/root", other, drive=0, writable=True), Attachment("/shared", base)
        binds = await provider.attach_all(0, wanted)
        assert [(each.target, each.writable) for each in binds] == [("/root", True), ("/shared", False)]
        assert [_read(each.source) for each in binds] == [{5: 5}, BASE]
        assert not await provider.fault_of(0)

    async def test_what_slots_share_never_changes_and_outlasts_each_of_them(
        self, provider: BlockStorage, base: Layers
    ) -> None:
        disks = [await provider.attach_read_only(slot, base) for slot in (0, 1)]
        images = [await provider.attach_memory(slot, "key", base, write_open=False) for slot in (0, 1)]
        assert images[0].is_file()
        assert images[0].samefile(images[1]), "clones would not share their page cache"
        for path in (disks[0], images[0]):
            with suppress(OSError), _opened(path) as fd:
                _write(fd, {0: 9})
                os.fsync(fd)
        await provider.release(0)
        assert _read(disks[1]) == _read(images[1]) == BASE

    async def test_a_memory_image_may_be_opened_for_writing_and_mapped_privately(
        self, provider: BlockStorage, base: Layers
    ) -> None:
        image = await provider.attach_memory(0, "key", base, write_open=True)
        with image.open("r+b") as file, mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE) as memory:
            assert memory[BLOCK_BYTES] == BASE[1]
            memory[BLOCK_BYTES] = 9
            with suppress(OSError):  # QEMU does this to each page that its guest frees
                linux.punch_hole(file.fileno(), 0, BLOCK_BYTES)
        assert _read(image) == BASE

    async def test_a_capture_holds_the_writes_before_its_switch(self, provider: BlockStorage, base: Layers) -> None:
        disk = await provider.attach_disk(0, 0, base)
        with _opened(disk) as fd:
            _write(fd, {1: 10})
            await provider.flush_disk(0, 0)
            _write(fd, {2: 11})
            await provider.switch_disk(0, 0)
            _write(fd, {2: 12})
            first = (*base, *await provider.seal_disk(0, 0))
            await provider.rebase_disk(0, 0, first)
            assert _read(disk) == {**BASE, 1: 10, 2: 12}

            await provider.switch_disk(0, 0)
            new = await provider.seal_disk(0, 0)
            assert not set(new) & set(first), "it sealed a layer from before the rebase"
            await provider.rebase_disk(0, 0, (*first, *new))
            await provider.switch_disk(0, 0)
            assert await provider.seal_disk(0, 0) == (), "nothing was written"
        await provider.release(0)
        assert await self.content(first) == {**BASE, 1: 10, 2: 11}
        assert await self.content((*first, *new)) == {**BASE, 1: 10, 2: 12}

    async def test_a_capture_is_whole_after_others_were_given_up(self, provider: BlockStorage, base: Layers) -> None:
        with _opened(await provider.attach_disk(0, 0, base)) as fd:
            for block in (5, 6, 7):
                _write(fd, {block: block})
                await provider.switch_disk(0, 0)
                if block == 6:
                    await provider.seal_disk(0, 0)
            sealed = await provider.seal_disk(0, 0)
        assert await self.content((*base, *sealed)) == {**BASE, 5: 5, 6: 6, 7: 7}

    async def test_a_disk_outlives_the_agent(
        self, provider: BlockStorage, base: Layers, start_agent: Callable[[], Awaitable[BlockStorage]]
    ) -> None:
        with _opened(await provider.attach_disk(0, 0, base)) as fd:
            _write(fd, {5: 5})
            later = await start_agent()
            _write(fd, {6: 6})
            await later.switch_disk(0, 0)
            sealed = await later.seal_disk(0, 0)
        assert await self.content((*base, *sealed)) == {**BASE, 5: 5, 6: 6}

    async def test_only_layers_that_no_slot_uses_are_deleted(self, provider: BlockStorage, base: Layers) -> None:
        spare = await self.write_layer({5: 5}, base)
        await provider.attach_disk(0, 0, base)
        assert await provider.detached_layers() == {spare.id}
        await provider.delete_layers([base[0].id, spare.id])
        await provider.release(0)
        assert await provider.detached_layers() == {base[0].id}
        assert await self.content(base) == BASE

    async def test_an_exported_layer_can_be_imported_unless_it_is_damaged(
        self, provider: BlockStorage, base: Layers
    ) -> None:
        top = await self.write_layer({1: 0, 5: 5}, base)
        with tempfile.TemporaryFile() as scratch, tempfile.TemporaryFile() as copy:
            blob = await provider.export_layer(top, scratch)
            copy.writelines(blob.chunks())
            copy.flush()
            await provider.delete_layers([top.id])
            await provider.limit_fetched(0)
            layer = await provider.import_layer(str(uuid.uuid4()), FileBlob(copy.fileno(), 0, blob.size, blob.digest))
            with pytest.raises(SourceError):
                await provider.import_layer(
                    str(uuid.uuid4()), FileBlob(copy.fileno(), 0, blob.size, f"sha256:{'0' * 64}")
                )
        assert not layer.remote, "the blob had no address"
        assert await self.content((*base, layer)) == {0: 1, 2: 3, 5: 5, BLOCKS - 1: 4}


class CheckedStorageSuite(StorageSuite):
    """For a provider that has `check_layers` and checksums, and keeps each layer's blocks as they are in a file."""

    @pytest.fixture
    def file_of(self) -> Callable[[Layer], Path]:
        raise NotImplementedError(f"{type(self).__name__} needs the fixture file_of")

    @pytest.mark.parametrize("damage", ["missing", "empty", "cut", "zeros"])
    async def test_a_lost_layer_is_refused_until_it_is_restored(
        self, provider: BlockStorage, base: Layers, file_of: Callable[[Layer], Path], damage: str
    ) -> None:
        stack = (*base, await self.write_layer({5: 5}, base))
        attaches: list[Callable[[int], Awaitable[Path]]] = [
            lambda slot: provider.attach_disk(slot, 0, stack),
            lambda slot: provider.attach_read_only(slot, stack),
            lambda slot: provider.attach_memory(slot, "key", stack, write_open=False),
        ]
        for attach in attaches:  # what another slot has open says nothing about what is stored
            await attach(0)
        whole = (file := file_of(base[0])).read_bytes()
        file.unlink()
        if damage != "missing":
            file.write_bytes({"empty": b"", "cut": whole[:-1], "zeros": bytes(len(whole))}[damage])

        await provider.check_layers(stack[1:])
        with pytest.raises(DamagedError, match=base[0].id):
            await provider.check_layers(stack)
        for attach in attaches:
            with pytest.raises(DamagedError, match=base[0].id):
                await attach(1)
            await provider.release(1)

        file.write_bytes(whole)
        await provider.check_layers(stack)
        assert [_read(await attach(1)) for attach in attaches] == [{**BASE, 5: 5}] * len(attaches)

    @pytest.mark.parametrize("reader", ["disk", "read-only disk", "memory"])
    async def test_a_damaged_block_is_an_error_and_a_fault_of_every_slot_that_has_its_layer(
        self, provider: BlockStorage, base: Layers, file_of: Callable[[Layer], Path], reader: str
    ) -> None:
        paths = {
            "disk": await provider.attach_disk(0, 0, base),
            "read-only disk": await provider.attach_read_only(0, base),
            "memory": await provider.attach_memory(0, "key", base, write_open=False),
        }
        await provider.attach_disk(1, 0, (*base, await self.write_layer({5: 5}, base)))
        await provider.attach_disk(2, 0, (await self.write_layer(BASE, ()),))
        assert _read(paths[reader]) == BASE
        with file_of(base[0]).open("r+b") as file:
            file.seek(file.read().index(bytes([BASE[2]]) * BLOCK_BYTES) + 100)
            file.write(bytes([BASE[2] ^ 4]))

        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            _read(paths[reader])
        fault = await provider.fault_of(0)
        assert fault
        assert "damaged" in fault.what
        assert await provider.faults() == {0: fault, 1: fault}
        with pytest.raises(DamagedError):
            await provider.merge_layers(str(uuid.uuid4()), base)
        with tempfile.TemporaryFile() as scratch, pytest.raises(DamagedError):
            await provider.export_layer(base[0], scratch)


@contextmanager
def _opened(disk: Path) -> Iterator[int]:
    with disk.open("r+b", buffering=0) as file:
        yield file.fileno()


def _write(fd: int, blocks: Blocks) -> None:
    for number, fill in blocks.items():
        os.pwrite(fd, bytes([fill]) * BLOCK_BYTES, number * BLOCK_BYTES)


def _read(disk: Path) -> Blocks:
    """From the provider, rather than from what the kernel remembers."""
    with disk.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        blocks = list(iter(lambda: file.read(BLOCK_BYTES), b""))
    for number, block in enumerate(blocks):
        assert block == block[:1] * BLOCK_BYTES, f"block {number} is a mixture"
    return {number: block[0] for number, block in enumerate(blocks) if block[0]}
