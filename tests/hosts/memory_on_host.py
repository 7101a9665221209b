"""Runs on a host, and prints what it holds for sandboxes, in bytes. It asks the kernel, not the agent.

Arguments: the home, the runtime folder, the agent's pid, the sandboxes' ids, and any other files whose cache is
of interest.
"""

import ctypes
import json
import mmap
import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

SYS_CACHESTAT = 451
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p


def cached_bytes(path):
    with suppress(FileNotFoundError), open(path, "rb") as file:
        status, fd = os.fstat(file.fileno()), file.fileno()
        if stat.S_ISBLK(status.st_mode):  # too large for mincore, and any kernel with ublk has this
            counts = (ctypes.c_uint64 * 5)()
            assert libc.syscall(SYS_CACHESTAT, fd, (ctypes.c_uint64 * 2)(), counts, 0) == 0
            return counts[0] * mmap.PAGESIZE
        if status.st_size:
            size, pages = ctypes.c_size_t(status.st_size), ctypes.create_string_buffer(status.st_size // 4096 + 1)
            address = ctypes.c_void_p(libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, fd, ctypes.c_long(0)))
            assert libc.mincore(address, size, pages) == 0
            libc.munmap(address, size)
            return pages.raw.count(1) * mmap.PAGESIZE
    return 0


def total(text, *names):
    return sum(int(kib) << 10 for name in names for kib in re.findall(rf"(?m)^{name}:\s+(\d+) kB", text))


def describe_vmm(process):
    """Of a restored one. The guest's pages are found by address, since Firecracker maps freed ones anew."""
    status, mappings = (process / "status").read_text(), re.split(r"(?m)^(?=\w+-)", (process / "smaps").read_text())[1:]
    starts = {int(text.partition("-")[0], 16): text for text in mappings}
    base = next(start - int(text.split()[2], 16) for start, text in starts.items() if "/vm/memory" in text)
    size = (process / "root/vm/memory").stat().st_size
    guest = sum(total(text, "Anonymous", "Swap") for start, text in starts.items() if 0 <= start - base < size)
    return {"guest": guest, "emulator": total(status, "RssAnon", "VmSwap") - guest, "tables": total(status, "VmPTE")}


def main(home, runtime, agent_pid, sandbox_ids, *others):
    (first_uid,) = (int(link.name) for link in Path("/run/agentenv/uids").iterdir() if os.readlink(link) == runtime)
    vmms, daemons = [], 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            is_vmm = 0 <= int((process / "status").read_text().partition("Uid:")[2].split()[0]) - first_uid < 65536
            if is_vmm and not _is_spare(process, sandbox_ids.split()):
                vmms.append(describe_vmm(process))
            elif is_vmm or process.name == agent_pid or _serves(process, runtime):
                daemons += total((process / "smaps_rollup").read_text(), "Pss")

    exports = []
    for record in Path(runtime, "blockd/exports").glob("*.json"):
        with suppress(FileNotFoundError):  # its slot has just been cleared
            exports.append(json.loads(record.read_text()))
    cache = {"memory images": 0, "disks": 0}
    for export in exports:
        path = f"/dev/ublkb{export['number']}" if export["ublk"] else f"{runtime}/blockd/fuse/{export['number']}"
        cache["memory images" if export["kind"].startswith("memory") else "disks"] += cached_bytes(path)
    cache["home"] = sum(cached_bytes(path) for path in Path(home).rglob("*") if path.is_file())
    tmpfs = os.statvfs(runtime)
    cache["runtime"] = (tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_frsize
    print(json.dumps({"vmms": vmms, "daemons": daemons, "cache": cache, "others": [*map(cached_bytes, others)]}))


def _is_spare(process, sandbox_ids):
    unit = re.search(r"agentenv-vm-(\w+)", (process / "cgroup").read_text())
    return unit and unit[1] not in sandbox_ids


def _serves(process, runtime):
    """The block server and the network daemon hold some file of the runtime folder, and a proxy worker names it."""
    words = (process / "cmdline").read_bytes()
    if b"agentenv" not in words or process.name == str(os.getpid()):
        return False
    is_a_worker = f"proxy.worker\0{runtime}/".encode() in words
    return is_a_worker or any(os.readlink(fd).startswith(runtime) for fd in (process / "fd").iterdir())


main(*sys.argv[1:])
