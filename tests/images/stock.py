"""Images of real programs, made from what is on this machine."""

import functools
import io
import subprocess
import sysconfig
import tarfile
from pathlib import Path

from agentenv_plugins.debian.base_image import base_digest, build_base_image
from agentenv_plugins.debian.build_cache import cached
from agentenv_plugins.ext4.provider import Ext4
from tests.hosts.host import CACHE
from tests.images.oci import Image, Layer, layer
from tests.images.tars import directory, member, symlink

BUSYBOX = Path("/bin/busybox")
PACKAGES = "/opt/packages"
"""Where `large` has this machine's Python packages."""
_LAYER_BYTES = 256 << 20


def static():
    """One program, which as `echo` is no shell."""
    return Image((layer(member("echo", BUSYBOX.read_bytes(), mode=0o755)),))


@functools.cache
def busybox():
    applets = set(subprocess.check_output([BUSYBOX, "--list"], text=True).split()) - {"busybox"}
    programs = (
        member("bin/busybox", BUSYBOX.read_bytes(), mode=0o755),
        *(symlink(f"bin/{a}", "busybox") for a in applets),
    )
    accounts = member("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"), member("etc/group", b"root:x:0:\n")
    return Image((layer(directory("root"), *sorted(programs, key=lambda entry: entry[0].name), *accounts),))


@functools.cache
def debian():
    """The files of the base template."""

    def pack(output, scratch):
        script = 'mount -o ro,loop "$1" "$2" && tar -C "$2" --xattrs --numeric-owner --exclude=./lost+found -cf "$3" .'
        arguments = build_base_image(CACHE / "guest", Ext4(), print), scratch, output / "debian.tar"
        subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", *arguments], check=True)

    with cached(CACHE / "debian-layer", base_digest(), pack) as folder:
        return Image((Layer.of((folder / "debian.tar").read_bytes(), "zstd"),))


def large(content_bytes):
    """Debian, pytest, and then more of this machine's files until there are that many bytes in all.

    Returns the image, with the bytes and the count of its regular files.
    """
    image, site = debian(), Path(sysconfig.get_path("purelib"))
    with tarfile.open(CACHE / "debian-layer" / base_digest() / "debian.tar") as archive:
        sizes = [header.size for header in archive if header.isreg()]
    pytest = "pytest", "pytest-*", "_pytest", "pluggy*", "iniconfig", "packaging", "pygments", "py.py"
    needed = [path for pattern in pytest for top in site.glob(pattern) for path in _files(top)]
    others = (path for top in (site, Path("/usr")) for path in _files(top))
    chosen, total = dict.fromkeys(needed), sum(sizes) + sum(path.stat().st_size for path in needed)
    while total < content_bytes and (path := next(others, None)):
        total += 0 if path in chosen else path.stat().st_size
        chosen[path] = None

    pending = list(chosen)[::-1]
    while pending:
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
            while pending and stream.tell() < _LAYER_BYTES:
                path = pending.pop()
                name = f"{PACKAGES}/{path.relative_to(site)}" if path.is_relative_to(site) else f"/opt{path}"
                archive.inodes.clear()  # so that no hard link leads into another layer
                archive.add(path, name)
        image = image.plus(Layer.of(stream.getvalue(), "zstd"))
    return image, total, len(sizes) + len(chosen)


def _files(top):
    paths = [top] if top.is_file() else top.rglob("*")
    return (path for path in paths if path.is_file() and not path.is_symlink())
