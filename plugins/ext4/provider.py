"""The filesystem provider. An untrusted tar is read by a process of its own."""

import asyncio
import json
import os
import sys
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from agentenv_host.plugin.errors import HostError, InvalidError, host_failure
from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.ext4 import writer

SPARE_INODES = 32
SPARE_BLOCKS = 256  # for bitmaps, group descriptors, long directories and lost+found


class Ext4(Filesystem):
    name = "ext4"
    version = 1

    def make_image(self, path: Path, size_bytes: int, tar: IO[bytes] | None = None) -> None:
        writer.format_image(path, size_bytes)
        if tar:
            writer.apply_tar(path, tar)

    def make_read_only_image(self, path: Path, tar: IO[bytes]) -> None:
        with tarfile.open(fileobj=tar, mode="r:") as archive:
            members = archive.getmembers()
        inodes = len(members) + SPARE_INODES
        blocks = sum(-(-member.size // writer.BLOCK_BYTES) if member.isreg() else 1 for member in members)
        blocks += SPARE_BLOCKS + inodes * writer.INODE_BYTES // writer.BLOCK_BYTES
        writer.format_image(path, blocks * writer.BLOCK_BYTES, journal=False, inodes=inodes)
        tar.seek(0)
        writer.apply_tar(path, tar)

    async def apply_tar(
        self, disk: Path, chunks: Iterable[bytes], *, limit_bytes: int, folder: str | None, algorithm: str
    ) -> str:
        options = [f"--limit={limit_bytes}", f"--algorithm={algorithm}", *([f"--folder={folder}"] if folder else [])]
        return await _run_unpacker(disk, options, chunks)


async def _run_unpacker(disk: Path, options: list[str], chunks: Iterable[bytes]) -> str:
    def feed() -> None:
        with suppress(BrokenPipeError), pipe:  # the unpacker says why it stopped reading
            for chunk in chunks:
                pipe.write(chunk)

    with host_failure("unpack a tar"):
        reading, writing = os.pipe()
        pipe = open(writing, "wb")  # noqa: ASYNC230, SIM115
        with open(reading, "rb") as stdin:  # noqa: ASYNC230
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.unpacker", str(disk), *options),
                stdin=stdin,
                stdout=asyncio.subprocess.PIPE,
            )
        try:
            await in_own_thread(feed)
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
    if process.returncode:
        raise HostError(f"the unpacker died with status {process.returncode}", hint="see the agent's log")
    answer = json.loads(output)
    if "error" in answer:
        raise (InvalidError if answer["invalid"] else HostError)(answer["error"], hint=answer["hint"])
    return str(answer["digest"])
