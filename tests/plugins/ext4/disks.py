"""Disks for the reader's tests, edited by this machine's kernel or by debugfs, and the reader without its process."""

import io
import os
import subprocess
from contextlib import ExitStack, contextmanager

from agentenv_host.plugin.filesystem_reader import Change, PatchStep
from agentenv_plugins.ext4.reading.__main__ import perform

BLOCK = 4096


def copy(disk, name):
    subprocess.run(["cp", "--sparse=always", disk, disk.with_name(name)], check=True)
    return disk.with_name(name)


@contextmanager
def mounted(disk):
    (folder := disk.with_suffix(".mount")).mkdir(exist_ok=True)
    subprocess.run(["mount", "-o", "loop,noinit_itable", disk, folder], check=True)
    try:
        yield bytes(folder)
    finally:
        subprocess.run(["umount", folder], check=True)


def debugfs(disk, *commands):
    """Returns the last line that it printed."""
    done = subprocess.run(
        ["/sbin/debugfs", "-w", "-f", "-", disk], input="\n".join(commands).encode(), capture_output=True
    )
    assert done.stderr.splitlines()[1:] == [], done.stderr
    return done.stdout.splitlines()[-1].decode()


def block_of(disk, path, logical=0):
    return int(debugfs(disk, f"bmap {path} {logical}"))


def overwrite(disk, offset, data):
    with disk.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def differing_ranges(old, new):
    one, other = old.read_bytes(), new.read_bytes()
    return [(at, at + BLOCK) for at in range(0, len(one), BLOCK) if one[at : at + BLOCK] != other[at : at + BLOCK]]


def answer(task, disks, paths=(), ranges=(), output=None):
    job = {"task": task, "paths": [path.hex() for path in paths], "ranges": ranges, "max_records": 10_000}
    with ExitStack() as stack:
        fds = [stack.enter_context(open(disk, "rb")).fileno() for disk in disks]
        perform(job, fds, output := output or io.BytesIO())
    output.seek(0)
    return output


def indexed(disk):
    (index := disk.with_suffix(".index")).write_bytes(answer("index", [disk]).read())
    return index


def changes(old, new, root=b"/"):
    lines = answer("changes", [old, new, indexed(old)], [root], differing_ranges(old, new))
    return {change.path: change.kind for change in Change.read_lines(lines)}


def patch(old, new, *roots):
    return answer("patch", [old, new, indexed(old)], roots, differing_ranges(old, new))


def patched_paths(old, new, *roots):
    return {step.path for step in PatchStep.read_lines(patch(old, new, *roots))}


def replayed(disk):
    """A copy, under what the replay of its journal writes."""
    with disk.with_suffix(".replay").open("w+b") as overlay:
        answer("replay", [disk], output=overlay)
        result, at, size = copy(disk, "replayed"), 0, os.fstat(fd := overlay.fileno()).st_size
        while at < size:
            try:
                start = os.lseek(fd, at, os.SEEK_DATA)
            except OSError:  # only a hole is left
                break
            at = os.lseek(fd, start, os.SEEK_HOLE)
            overwrite(result, start, os.pread(fd, at - start, start))
    return result
