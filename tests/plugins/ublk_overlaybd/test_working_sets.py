import ctypes
import mmap
import os
import tempfile
from pathlib import Path

import pytest

from agentenv_plugins.ublk_overlaybd import working_sets
from agentenv_plugins.ublk_overlaybd.working_sets import read_ahead, touched_ranges
from tests.hosts.host import TIMEOUT_SCALE, eventually

PAGE = mmap.PAGESIZE
PAGES = 4096


@pytest.fixture
def image():
    """Not in /tmp, which may be a tmpfs, where all is cached."""
    with tempfile.NamedTemporaryFile(dir="/var/tmp", buffering=0) as file:
        file.write(os.urandom(PAGES * PAGE))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield Path(file.name)


def touched_by_writing(image, pages, *, first_mapped=0):
    """A write maps in one page, where a read also maps its neighbours."""
    with image.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, offset=first_mapped * PAGE) as memory:
        for page in pages:
            memory[(page - first_mapped) * PAGE] = 1
        return [(offset // PAGE, length // PAGE) for offset, length in touched_ranges(os.getpid(), str(image))]


def test_touched_pages_are_found_by_their_place_in_the_file_and_small_gaps_are_bridged(image):
    pages = [100, 101, 109, 118, PAGES - 1]
    assert touched_by_writing(image, pages, first_mapped=64) == [(100, 10), (118, 1), (PAGES - 1, 1)]


def test_a_working_set_is_bounded(image, monkeypatch):
    monkeypatch.setattr(working_sets, "MAX_BYTES", 5 * PAGE)
    assert touched_by_writing(image, [0, 1, 2, 50, 51, 52, 100]) == [(0, 3), (50, 2)]


def test_reading_ahead_caches_those_ranges_and_no_more(image):
    def cached_pages():
        with image.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as memory:
            address, flags = ctypes.addressof(ctypes.c_char.from_buffer(memory)), ctypes.create_string_buffer(PAGES)
            assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(memory)), flags) == 0
        return [page for page, flag in enumerate(flags.raw) if flag & 1]

    assert cached_pages() == []
    read_ahead(image, [(10 * PAGE, 3 * PAGE), (1000 * PAGE, 2000 * PAGE)])
    eventually(lambda: cached_pages() == [*range(10, 13), *range(1000, 3000)], 10 * TIMEOUT_SCALE)
