import json
import random
import tempfile
from contextlib import suppress

import pytest

from agentenv_host.plugin.errors import InvalidError, SourceError
from agentenv_plugins.oci.archive import read_archive
from agentenv_plugins.oci.reference import Reference
from tests.images.oci import Image, digest_of, index_of, layer
from tests.images.tars import member, symlink, tar

DIGEST = digest_of(b"")
IMAGE = Image((layer(member("a", b"a")), layer(member("b", b"b"), compression="zstd")), {"User": "7"})


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("index.docker.io/ubuntu:22.04", "docker.io/library/ubuntu:22.04"),
        ("team/a__b.c-d", "docker.io/team/a__b.c-d:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        (f"[::1]:5000/a/b:ignored@{DIGEST}", f"[::1]:5000/a/b@{DIGEST}"),
    ],
)
def test_a_name_means_what_it_does_to_docker(short, full):
    assert str(Reference.parse(short)) == full


@pytest.mark.parametrize(
    "text", ["", "Ubuntu", "a:", "a/../b", "a?b", "a:b\n", "a@sha256:0", "u:p@h.invalid/a", "h:99999/a"]
)
def test_what_is_no_name_is_refused(text):
    with pytest.raises(InvalidError, match="cannot name an image"):
        Reference.parse(text)


def test_the_longest_prefix_picks_the_mirror():
    mirrors = {"docker.io": "all.invalid/hub", "docker.io/team": "team.invalid"}
    names = [str(Reference.parse(name).with_mirror(mirrors)) for name in ("team/a:1", "teams/a:1", "other.invalid/a:1")]
    assert names == ["team.invalid/a:1", "all.invalid/hub/teams/a:1", "other.invalid/a:1"]


def layout_of(*images):
    blobs = {f"blobs/{digest_of(b).replace(':', '/')}": b for image in images for b in (image.manifest, *image.blobs)}
    return tar(*(member(name, content) for name, content in (blobs | {"index.json": index_of(*images)}).items()))


def blobs_in(archive):
    with tempfile.TemporaryFile() as file:
        file.write(archive)
        return [b"".join(each.blob.chunks()) for each in read_archive(file).layers]


def test_docker_may_save_a_layer_as_a_link_to_its_twin():
    image = Image(IMAGE.layers[:1] * 2)
    listing = json.dumps([{"Config": "config", "Layers": ["0/layer.tar", "1/layer.tar"]}]).encode()
    files = member("config", image.config), member("manifest.json", listing), member("0/layer.tar", image.blobs[1])
    assert blobs_in(tar(*files, symlink("1/layer.tar", "../0/layer.tar"))) == image.blobs[1:]
    with pytest.raises(SourceError, match="lacks '1/layer"):
        blobs_in(tar(*files, symlink("1/layer.tar", "/etc/passwd")))


def test_an_archive_of_several_images_is_not_guessed_at():
    with pytest.raises(InvalidError, match="several images"):
        blobs_in(layout_of(IMAGE, IMAGE.plus(User="8")))


def test_a_damaged_layout_is_refused_or_read_right(request):
    whole, rng = layout_of(IMAGE), random.Random(1)
    assert blobs_in(whole) == IMAGE.blobs[1:]
    places = [at for at, byte in enumerate(whole) if byte]
    for _ in range(20_000 if request.config.getoption("full") else 500):
        damaged = bytearray(whole)
        damaged[rng.choice(places)] = rng.choice(b'\0\xff"{}[]09-/.')
        with suppress(InvalidError, SourceError):
            assert blobs_in(damaged) == IMAGE.blobs[1:]
