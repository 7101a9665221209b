"""The tracer, on a process that loads as Firecracker does: it maps its image, and at once reads it."""

import asyncio
import mmap
import signal
import subprocess
import sys

import pytest

from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_plugins.firecracker.patching import load_with_patch

PAGE = mmap.PAGESIZE
PAGES, LOW_PAGES = 4096, 1001
LOADER = f"""
import mmap, signal, sys
signals = []
signal.signal(signal.SIGUSR1, lambda *_: signals.append(1))
print(flush=True)
if input() == "fail":
    sys.exit(3)
signal.raise_signal(signal.SIGUSR1)
with open(sys.argv[1], "rb") as image:
    regions = [(0, {LOW_PAGES * PAGE}), ({LOW_PAGES * PAGE}, {(PAGES - LOW_PAGES) * PAGE})]
    low, high = [mmap.mmap(image.fileno(), size, access=mmap.ACCESS_COPY, offset=at) for at, size in regions]
    seen = low[:] + high[:]
sys.stdout.buffer.write(seen + bytes(signals))
"""


@pytest.fixture
def loader(tmp_path):
    (image := tmp_path / "vm/memory").parent.mkdir()
    image.write_bytes(b"i" * PAGES * PAGE)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-IS", "-c", LOADER, image], bufsize=0, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()
    assert image.read_bytes() == b"i" * PAGES * PAGE


async def load(process, patch, order=b"load\n"):
    """What the process saw in its memory, and then a byte for each signal."""
    output = []

    async def call():
        process.stdin.write(order)
        output.append(await asyncio.to_thread(process.stdout.read))
        if not output[0]:
            raise HostError("the load failed")

    await load_with_patch(process.pid, PAGES * PAGE, patch, call)
    return output[0]


async def test_the_patch_is_there_before_the_first_read_and_no_signal_is_lost(loader):
    pages = [range(LOW_PAGES - 2, LOW_PAGES + 2), *(range(n, n + 1) for n in range(LOW_PAGES + 4, PAGES, 2))]
    contents = {n: n.to_bytes(2) * (PAGE // 2) for each in pages for n in each}
    patch = MemoryPatch([range(each.start * PAGE, each.stop * PAGE) for each in pages], b"".join(contents.values()))
    assert len(patch.ranges) > 1024, "more than one system call takes"
    is_right = await load(loader, patch) == b"".join(contents.get(n, b"i" * PAGE) for n in range(PAGES)) + b"\1"
    assert is_right
    assert await asyncio.to_thread(loader.wait) == 0


async def test_a_process_that_cannot_be_patched_is_killed_before_it_reads(loader):
    with pytest.raises(OSError, match="lacks a place"):
        await load(loader, MemoryPatch([range(PAGES * PAGE, (PAGES + 1) * PAGE)], bytes(PAGE)))
    assert await asyncio.to_thread(loader.wait) == -signal.SIGKILL


async def test_a_load_that_fails_gives_its_own_error_and_keeps_its_exit_status(loader):
    with pytest.raises(HostError, match="the load failed"):
        await load(loader, MemoryPatch([], b""), b"fail\n")
    assert await asyncio.to_thread(loader.wait) == 3
