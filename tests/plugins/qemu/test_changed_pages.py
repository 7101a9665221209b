import ctypes
import mmap
import os

from agentenv_plugins.qemu.changed_pages import PAGE_BYTES, copy_changed_pages


def test_only_the_pages_written_through_a_private_mapping_are_copied(tmp_path):
    size = 1024 * PAGE_BYTES
    (tmp_path / "image").write_bytes(b"i" * size)
    with (tmp_path / "image").open("rb") as image, (tmp_path / "pages").open("w+b") as pages:
        memory = mmap.mmap(image.fileno(), size, access=mmap.ACCESS_COPY)
        assert memory[:] == b"i" * size  # read, and so present, but still the file's
        written = [0, *range(300, 900), 1023]
        for page in written:
            memory[page * PAGE_BYTES] = ord("w")
        copy_changed_pages(os.getpid(), ctypes.addressof(ctypes.c_char.from_buffer(memory)), size, pages)

    changed = b"w" + b"i" * (PAGE_BYTES - 1)
    expected = b"".join(changed if page in written else bytes(PAGE_BYTES) for page in range(1024))
    assert (tmp_path / "pages").read_bytes() == expected
