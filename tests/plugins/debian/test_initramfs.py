import io
import stat

from agentenv_plugins.debian.initramfs import pack_initramfs


def unpack(archive: bytes) -> dict[str, tuple[int, tuple[int, int], bytes]]:
    """Reads as the kernel's buffer-format document prescribes: mode, device and content by name."""
    stream = io.BytesIO(archive)
    members = {}
    while magic := stream.read(6):
        assert magic == b"070701"
        fields = [int(stream.read(8), 16) for _ in range(13)]
        name = stream.read(fields[11])
        stream.read(-stream.tell() % 4)
        members[name[:-1].decode()] = (fields[1], (fields[9], fields[10]), stream.read(fields[6]))
        stream.read(-stream.tell() % 4)
    return members


def test_the_kernel_finds_a_console_and_an_executable_init() -> None:
    members = unpack(pack_initramfs(b"#!sh\n", b"busybox", {}))
    assert members["init"] == (stat.S_IFREG | 0o755, (0, 0), b"#!sh\n")
    assert members["bin/busybox"] == (stat.S_IFREG | 0o755, (0, 0), b"busybox")
    assert members["dev/console"] == (stat.S_IFCHR | 0o600, (5, 1), b"")
    assert list(members)[-1] == "TRAILER!!!"


def test_modules_sort_in_loading_order() -> None:
    modules = {name: name.encode() for name in "zyxwvutsrqpo"}
    members = unpack(pack_initramfs(b"", b"", modules))
    names = sorted(name for name in members if name.startswith("modules/"))
    assert [members[name][2] for name in names] == list(modules.values())
