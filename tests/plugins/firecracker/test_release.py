"""Fetching Firecracker, from a server on loopback."""

import functools
import hashlib
import http.server
import io
import tarfile
import threading

import pytest

from agentenv_host.plugin.errors import HostError
from agentenv_plugins.firecracker.features import Features
from agentenv_plugins.firecracker.release import VERSION, FirecrackerSettings
from agentenv_plugins.firecracker.vmm import Firecracker

SCRIPT = b"#!/bin/sh\necho Firecracker v1.16.1\n"


@pytest.fixture
def release(tmp_path):
    """Laid out as the official archive is."""
    served = tmp_path / "served"
    served.mkdir()
    with tarfile.open(served / "release.tgz", "w:gz") as tar:
        for name, content in (("firecracker-v1.16.1-x86_64.debug", b"symbols"), ("firecracker-v1.16.1-x86_64", SCRIPT)):
            member = tarfile.TarInfo(f"release-v1.16.1-x86_64/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield {
            "release_url": f"http://127.0.0.1:{server.server_port}/release.tgz",
            "release_sha256": hashlib.sha256((served / "release.tgz").read_bytes()).hexdigest(),
        }
        server.shutdown()


async def test_setup_fetches_the_release_once(tmp_path, release):
    firecracker, reports = Firecracker(FirecrackerSettings(**release), tmp_path), []
    assert not firecracker.checks()[1].met
    await firecracker.set_up(reports.append)
    await firecracker.set_up(reports.append)
    assert len(reports) == 1
    assert firecracker.checks()[1].met
    await firecracker.start()
    assert firecracker.identity().version == "1.16"


@pytest.mark.parametrize(("key", "words"), [("release_sha256", "has the SHA-256"), ("release_url", "404")])
async def test_a_wrong_or_missing_archive_installs_nothing(tmp_path, release, key, words):
    wrong = "0" * 64 if key == "release_sha256" else release[key] + ".absent"
    with pytest.raises(HostError, match=f"{words}.*firecracker.binary"):
        await Firecracker(FirecrackerSettings(**release | {key: wrong}), tmp_path).set_up(print)
    assert not (tmp_path / "bin").exists()


async def test_an_old_release_is_refused(tmp_path):
    binary = tmp_path / "firecracker"
    binary.write_bytes(SCRIPT.replace(b"1.16.1", b"1.9.1"))
    binary.chmod(0o755)
    with pytest.raises(HostError, match=r"1\.12\.0 or later"):
        await Firecracker(FirecrackerSettings(binary=binary), tmp_path).start()


def test_releases_with_the_large_diff_fault_take_full_snapshots():
    assert Features((1, 14, 1)).diffs_are_sound(3072)
    assert not Features((1, 14, 1)).diffs_are_sound(3074)
    assert Features((1, 14, 2)).diffs_are_sound(3074)


def test_the_release_that_setup_fetches_has_been_proven_with_memory_patches():
    assert Features(tuple(map(int, VERSION.removeprefix("v").split(".")))).patches_memory


def test_a_mirror_that_the_first_release_was_given_keeps_its_digest():
    def digest(**settings):
        return FirecrackerSettings(**settings).release_sha256

    assert digest(release_url="http://127.0.0.1/firecracker.tgz").startswith("d4a32ab2")
    assert digest(release_url="http://127.0.0.1/firecracker-v1.16.1-x86_64.tgz") == digest()
    assert digest(release_url="http://127.0.0.1/firecracker.tgz", release_sha256="0" * 64) == "0" * 64
    assert digest().startswith("382a02a8")
