"""Runs one target under Atheris, which is libFuzzer for Python, in a process of its own."""

import hashlib
import os
import re
import resource
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tests.hosts.host import CACHE, REPOSITORY, TIMEOUT_SCALE

TARGETS = {
    "lsmt": "engine",
    "zfile": None,
    "tar": "ext4",
    "ext4": "ext4",
    "dns": None,
    "proxy_requests": None,
    "proxy_replies": None,
    "gateway_requests": None,
    "host_frames": None,
    "envd_http": None,
    "envd_frames": None,
    "envd_uploads": None,
}
"""The modules in `targets`, and which extension of native/bindings.py each needs built with sanitizers."""
EXTENSIONS = {"engine": "agentenv_plugins.ublk_overlaybd._engine", "ext4": "agentenv_plugins.ext4._ext4"}
HANG_S = 30
MAX_MEMORY_MIB = 1024
SANITIZE = "-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"


@dataclass(frozen=True)
class Result:
    failed: bool
    cpu_s: float
    runs: int
    edges: int
    """The branches of Python and C that some input has taken."""
    corpus: int
    log: Path


def fuzz(module, extension, folder, options):
    """`folder` keeps the corpus, the log and any input that fails. `options` are libFuzzer's."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / 'guest'}", "PYTHONHASHSEED": "0"}
    if extension:
        environment |= {
            "SANITIZED_EXTENSION": f"{EXTENSIONS[extension]}={_sanitized(extension)}",
            "LD_PRELOAD": str(Path(sysconfig.get_path("platlib"), "asan_with_fuzzer.so")),  # part of Atheris
            # Python's own allocator would hide the bounds of the buffers that it lends, and it frees little at exit.
            "PYTHONMALLOC": "malloc",
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2:quarantine_size_mb=64",
        }
    limits = [f"-timeout={round(HANG_S * TIMEOUT_SCALE)}", f"-rss_limit_mb={MAX_MEMORY_MIB}"]
    command = [sys.executable, "-P", "-m", "tests.fuzz.process", module, "-print_final_stats=1", *limits, *options]
    before = _cpu_of_children_s()
    # In memory, since a target's fsync would take longer than all else.
    with (log := folder / "log").open("wb") as output, tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        environment["TMPDIR"] = scratch
        status = subprocess.call(command, cwd=folder, env=environment, stdout=output, stderr=output)
    text = log.read_text(errors="replace")
    figures = (r"number_of_executed_units: (\d+)", r" cov: (\d+)", r" corp: (\d+)")
    last = (int(["0", *re.findall(figure, text)][-1]) for figure in figures)
    return Result(status != 0, _cpu_of_children_s() - before, *last, log)


def _cpu_of_children_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _sanitized(extension):
    """Built by clang, since libFuzzer cannot use gcc's kind of coverage."""
    sources = sorted(path for path in (REPOSITORY / "native").iterdir() if path.is_file())
    digest = hashlib.sha256(b"".join([SANITIZE.encode(), *map(Path.read_bytes, sources)])).hexdigest()
    built = CACHE / "fuzz" / "builds" / f"{extension}-{digest[:16]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        # Linked without the sanitizers' runtime, which is preloaded.
        tools = {"CC": f"clang {SANITIZE}", "LDSHARED": "clang -shared", "CFLAGS": "-gline-tables-only"}
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch, chdir(scratch):
            shutil.copytree(REPOSITORY / "native", "native")
            with mock.patch.dict(os.environ, tools):
                library = runpy.run_path("native/bindings.py")[extension]().compile()
            Path(library).rename(built)
    return built
