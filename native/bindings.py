"""The cffi extension modules. Each header is also its own cdef, so the two cannot drift apart."""

import re
from collections.abc import Sequence
from pathlib import Path

from cffi import FFI

NATIVE = Path("native")
FLAGS = ["-std=gnu11", "-O2", "-D_GNU_SOURCE=", "-Wall", "-Wextra"]


def extension(module: str, *, bound: Sequence[str], private: Sequence[str] = (), libraries: Sequence[str] = ()) -> FFI:
    """Compile NAME.c for every name, and give Python what the headers of the `bound` ones declare."""
    ffi = FFI()
    for name in bound:
        ffi.cdef(re.sub(r"(?m)^#.*$", "", (NATIVE / f"{name}.h").read_text()))
    ffi.set_source(
        module,
        "".join(f'#include "{name}.h"\n' for name in bound),
        sources=[str(NATIVE / f"{name}.c") for name in (*bound, *private)],
        depends=[str(header) for header in NATIVE.glob("*.h")],
        include_dirs=[str(NATIVE)],
        libraries=list(libraries),
        extra_compile_args=FLAGS,
    )
    return ffi


def spawn() -> FFI:
    return extension("agentenv_plugins.supervisor._spawn", bound=["spawn"])


def engine() -> FFI:
    ffi = extension(
        "agentenv_plugins.ublk_overlaybd._engine",
        bound=[
            *("block_checksum", "layer_index", "layer_file", "layer_stack", "layer_writer", "upper_layer", "disk"),
            *("fuse_front", "ublk_control", "ublk_shim"),
        ],
        private=["file_io", "workers"],
        libraries=["uring"],
    )
    ffi.cdef('extern "Python" int fetch_chunk(void *context, uint64_t chunk);')
    return ffi


def ext4() -> FFI:
    return extension(
        "agentenv_plugins.ext4._ext4",
        bound=["ext4_image", "ext4_reader"],
        private=["ext4_cache", "file_io"],
        libraries=["ext2fs", "com_err"],
    )
