"""A filesystem that a guest has overwritten in places. The reader blames the guest, or lists what a full walk finds.

An input is a series of edits: one of the blocks in use, an offset in it, a length, and that many bytes. The
filesystem has no checksums, so that an edit gets past them.
"""

import io
import stat
import struct
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from agentenv_host.plugin.errors import InvalidError, NotFoundError, WorkloadError
from agentenv_host.plugin.filesystem_reader import Change, Entry
from agentenv_plugins.changes.grading import checked_batches
from agentenv_plugins.ext4.reading.volume import ROOT, Volume
from agentenv_plugins.ext4.writer import FEATURES, apply_tar
from tests.fuzz.targets.tar import ACL
from tests.images.tars import hard_link, member, symlink, tar, xattrs
from tests.plugins.ext4.disks import BLOCK, answer, block_of, copy, debugfs, indexed, overwrite

COVERED = ("agentenv_plugins.ext4.reading",)
MAX_BYTES = 256
WORDS = [
    bytes.fromhex("0af3"),
    bytes.fromhex("c03b3998"),
    b"\xff" * 4,
    bytes(4),
    b"\2\0\0\0",
    b"\x0c\0\0\0",
    b"..",
    b"/",
]
EDIT = struct.Struct("<BHB")

_FOLDER = tempfile.TemporaryDirectory()
OLD = Path(_FOLDER.name, "old")
_FEATURES = f"none,has_journal,{FEATURES.replace('metadata_csum,', '')}"
_SAME = "-U", "5eed5eed-5eed-5eed-5eed-5eed5eed5eed", "-E", "hash_seed=5eed5eed-5eed-5eed-5eed-5eed5eed5eed"
subprocess.run(["/sbin/mke2fs", "-qF", "-b4096", "-I256", "-N48", "-O", _FEATURES, *_SAME, OLD, "9M"], check=True)
_MEMBERS = (
    *(member("d/f", b"text" * 2000), hard_link("h", "d/f"), symlink("s", "d"), symlink("long", "d/" + "./" * 40)),
    member("d/e/x", pax_headers=xattrs({"user.a": b"v" * 200, "system.posix_acl_access": ACL})),
    *(member(f"full/{number:0250}") for number in range(17)),  # so that it has a hash tree
)
apply_tar(OLD, io.BytesIO(tar(*_MEMBERS)))
debugfs(OLD, *(f"bmap -a /d/e/x {2 * number}" for number in range(6)), "sif /d/e/x size 50000")  # a tree of extents
# The journal has a transaction, but is marked as empty until an edit says otherwise.
debugfs(OLD, "journal_open", f"journal_write -b {block_of(OLD, '/h')} {OLD}", "journal_close")
JOURNAL = block_of(OLD, "<8>")
overwrite(OLD, JOURNAL * BLOCK + 28, bytes(4))
NEW, INDEX, BEFORE = copy(OLD, "new"), indexed(OLD), OLD.read_bytes()
IN_USE = [
    number for number in range(len(BEFORE) // BLOCK) if BEFORE[number * BLOCK : (number + 1) * BLOCK].strip(b"\0")
]


def walk(disk):
    with disk.open("rb") as file:
        volume, facts, pending = Volume(file.fileno()), {}, [(b"", ROOT)]
        for path, number in pending:
            if (inode := volume.inode(number)).size > 1 << 20 or len(pending) > 1000:
                raise WorkloadError("too large for this")
            content = volume.read(inode, 0, inode.size) if stat.S_ISREG(inode.mode) else b""
            target = volume.target(inode) if stat.S_ISLNK(inode.mode) else b""
            facts[path or b"/"] = inode.mode, inode.uid, inode.gid, inode.device, content, target, volume.xattrs(inode)
            if inode.is_directory:
                pending += [(path + b"/" + name, child) for name, child in volume.names(inode).items()]
        return facts


FACTS = walk(OLD)


def seeds():
    yield EDIT.pack(IN_USE.index(JOURNAL), 31, 1) + b"\1"
    for place in range(len(IN_USE)):
        yield EDIT.pack(place, 1024 + 4, 1) + b"\1" + EDIT.pack(place, 32, 1) + b"a"


def check(data):
    written = set()
    while len(data) > EDIT.size:
        place, offset, length = EDIT.unpack_from(data)
        block, offset, data = IN_USE[place % len(IN_USE)], offset % BLOCK, data[EDIT.size :]
        overwrite(NEW, block * BLOCK + offset, data[: min(length, BLOCK - offset)])
        written.add(block * BLOCK)
        data = data[length:]
    try:
        _read([(at, at + BLOCK) for at in written])
    finally:
        for at in written:
            overwrite(NEW, at, BEFORE[at : at + BLOCK])


def _read(ranges):
    with suppress(WorkloadError), tempfile.TemporaryFile() as overlay:
        answer("replay", [NEW], output=overlay)
    with suppress(WorkloadError):
        answer("index", [NEW])
    with suppress(WorkloadError, NotFoundError, InvalidError):
        answer("read", [NEW], [b"/long/f"], [(10, 9000)])
    for task, disks, take in (
        ("entries", [NEW], Entry.read_lines),
        ("patch", [OLD, NEW, INDEX], lambda lines: checked_batches(lines, [b"/"])),
    ):
        try:
            lines = answer(task, disks, [b"/"], ranges)
        except WorkloadError:
            continue
        list(take(lines))
    try:
        lines, facts = answer("changes", [OLD, NEW, INDEX], [b"/"], ranges), walk(NEW)
    except WorkloadError:
        return
    expected = {path for path in FACTS.keys() | facts.keys() if FACTS.get(path) != facts.get(path)}
    assert {change.path for change in Change.read_lines(lines)} == expected
