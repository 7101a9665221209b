"""Seeded edits of a real tree, and a comparison of two trees through the kernel. It also runs in guests, alone."""

import hashlib
import json
import os
import random
import shutil
import stat
import sys
from contextlib import suppress

NAMES = [b"a", b"b", b"c", b"d", "é ü".encode(), b"\xff\xfe", b"line\nbreak", b"n" * 255]
SIZES = [0, 1, 100, 4096, 4097, 50_000]


def walk(top):
    paths = [top]
    for path in paths:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            paths += [os.path.join(path, name) for name in sorted(os.listdir(path))]
    return paths


def describe(top):
    """By the hex of each path under `top`: what counts as a change, then its time and the first of its names."""
    facts, first_names = {}, {}
    for path in walk(top):
        status, content, name = os.lstat(path), b"", path[len(top) :].hex()
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                content = file.read()
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        keys = sorted(os.listxattr(path, follow_symlinks=False))
        xattrs = [[key, os.getxattr(path, key, follow_symlinks=False).hex()] for key in keys]
        own = [
            status.st_mode,
            status.st_uid,
            status.st_gid,
            status.st_rdev,
            hashlib.sha256(content).hexdigest(),
            xattrs,
        ]
        time = None if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns
        facts[name] = [own, time, first_names.setdefault(status.st_ino, name)]
    return facts


def differences(before, after, top):
    kinds = dict.fromkeys(before.keys() - after.keys(), "deleted") | dict.fromkeys(
        after.keys() - before.keys(), "added"
    )
    kinds |= {name: "modified" for name in before.keys() & after.keys() if before[name][0] != after[name][0]}
    return {top + bytes.fromhex(name): kind for name, kind in kinds.items()}


class Editor:
    def __init__(self, top, seed):
        self.top, self.rng = top, random.Random(seed)

    def populate(self):
        os.makedirs(crowded := self.top + b"/crowded")
        for number in range(60):  # so that it has a hash tree
            self.write(b"%b/%0200d" % (crowded, number), b"%d" % number)
        self.run(60, [self.new_directory, *[self.new_file] * 3, self.link, self.symlink, self.xattr, self.fragment])

    def edit(self, count):
        made = self.new_file, self.new_directory, self.link, self.symlink, self.special, self.fragment
        subtle = self.overwrite, self.overwrite, self.same_again, self.touch, self.resize, self.swap
        self.run(count, [*made, *subtle, self.remove, self.rename, self.chmod, self.chown, self.xattr])

    def run(self, count, edits):
        for _ in range(count):
            with suppress(IndexError):  # there is nothing yet that it applies to
                self.rng.choice(edits)()

    def any(self, *types):
        """Those in the crowded folder count as one."""
        paths = [path for path in walk(self.top)[1:] if not types or stat.S_IFMT(os.lstat(path).st_mode) in types]
        few = [path for path in paths if b"0" * 100 not in path]
        return self.rng.choice(few if few and self.rng.random() < 0.8 else paths)

    def free_place(self, keeping=b""):
        folders = [path for path in walk(self.top) if stat.S_ISDIR(os.lstat(path).st_mode) and len(path) < 1000]
        places = [os.path.join(folder, name) for folder in folders for name in NAMES]
        if keeping:
            places = [p for p in places if not ((p + b"/").startswith(keeping + b"/") or keeping.startswith(p + b"/"))]
        self.delete(place := self.rng.choice(places))
        return place

    def delete(self, path):
        if os.path.lexists(path):
            (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def write(self, path, content, offset=0):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
        os.pwrite(fd, content, offset)
        os.close(fd)

    def new_file(self):
        self.write(self.free_place(), self.rng.randbytes(self.rng.choice(SIZES)))

    def fragment(self):
        """More extents than its inode holds, and some that are allocated but not written."""
        path = self.free_place()
        for number in range(8):
            self.write(path, self.rng.randbytes(10), number * 20_000)
        with open(path, "r+b") as file:
            os.posix_fallocate(file.fileno(), 150_000, 20_000)

    def new_directory(self):
        os.mkdir(self.free_place())

    def link(self):
        os.link(path := self.any(stat.S_IFREG, stat.S_IFLNK), self.free_place(path), follow_symlinks=False)

    def symlink(self):
        os.symlink(self.rng.choice([b"/etc", b"..", b"a", b"t" * 59, b"t" * 60]), self.free_place())

    def special(self):
        kind = self.rng.choice([stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR])
        os.mknod(self.free_place(), kind | 0o600, self.rng.choice([os.makedev(1, 3), os.makedev(511, 70_000)]))

    def overwrite(self):
        """Its size and times stay."""
        status = os.lstat(path := self.any(stat.S_IFREG))
        self.write(path, self.rng.randbytes(1), self.rng.choice(range(status.st_size)))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def same_again(self):
        status = os.lstat(path := self.any(stat.S_IFREG))
        with open(path, "rb") as file:
            content = file.read()
        os.truncate(path, 0)
        self.write(path, content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def swap(self):
        one, other, aside = self.any(stat.S_IFREG), self.any(stat.S_IFREG), self.top + b"/aside"
        for source, target in ((one, aside), (other, one), (aside, other)) if one != other else ():
            os.rename(source, target)

    def touch(self):
        os.utime(self.any(), ns=(1, self.rng.getrandbits(62)), follow_symlinks=False)

    def resize(self):
        os.truncate(self.any(stat.S_IFREG), self.rng.choice(SIZES))

    def remove(self):
        self.delete(self.any())

    def rename(self):
        os.rename(path := self.any(), self.free_place(path))

    def chmod(self):
        os.chmod(self.any(stat.S_IFREG, stat.S_IFDIR), self.rng.getrandbits(12))

    def chown(self):
        os.lchown(self.any(), self.rng.choice([0, 1000, 3_000_000]), self.rng.choice([0, 70_000]))

    def xattr(self):
        acl = bytes.fromhex(
            "02000000 01000600ffffffff 02000400e8030000 04000400ffffffff 10000400ffffffff 20000400ffffffff"
        )
        values = (
            ("user.a", b""),
            ("user.a", b"short"),
            ("user.b", self.rng.randbytes(500)),
            ("system.posix_acl_access", acl),
        )
        os.setxattr(self.any(stat.S_IFREG, stat.S_IFDIR), *self.rng.choice(values))


if __name__ == "__main__":
    folder, seed, count = os.fsencode(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    Editor(folder, seed).edit(count) if os.path.exists(folder) else Editor(folder, seed).populate()
    print(json.dumps(describe(folder)))
