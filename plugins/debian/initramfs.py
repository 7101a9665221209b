"""The archive that the guest kernel unpacks and starts: busybox, the virtio drivers and guest/init."""

import stat
from collections.abc import Mapping
from typing import NamedTuple


class Member(NamedTuple):
    name: str
    mode: int
    content: bytes = b""
    device: tuple[int, int] = (0, 0)


def pack_initramfs(init: bytes, busybox: bytes, modules: Mapping[str, bytes]) -> bytes:
    """An uncompressed cpio in the "newc" format. Modules are numbered, so init loads them in this order."""
    members = [
        *(Member(name, stat.S_IFDIR | 0o755) for name in ("bin", "dev", "modules", "proc", "sys")),
        Member("dev/console", stat.S_IFCHR | 0o600, device=(5, 1)),
        Member("bin/busybox", stat.S_IFREG | 0o755, busybox),
        Member("init", stat.S_IFREG | 0o755, init),
        *(
            Member(f"modules/{position:02}-{name}.ko", stat.S_IFREG | 0o644, content)
            for position, (name, content) in enumerate(modules.items())
        ),
        Member("TRAILER!!!", 0),
    ]
    return b"".join(_record(inode, member) for inode, member in enumerate(members, start=1))


def _record(inode: int, member: Member) -> bytes:
    name = member.name.encode() + b"\0"
    owner, links, mtime, home_device, checksum = (0, 0), 1, 0, (0, 0), 0
    fields = (inode, member.mode, *owner, links, mtime, len(member.content), *home_device, *member.device)
    header = b"070701" + b"".join(b"%08x" % field for field in (*fields, len(name), checksum))
    return _padded(header + name) + _padded(member.content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
