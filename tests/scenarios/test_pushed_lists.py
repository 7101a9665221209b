"""`template push --from-file`, which turns ordinary images into lazy ones."""

import json
import random
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from agentenv_plugins.builder.lazy_copies import CACHED_IMAGES
from tests.images import stock
from tests.images.oci import Image, digest_of, layer
from tests.images.tars import member
from tests.scenarios.shell import run

pytestmark = pytest.mark.portable

MIB = 1 << 20


def saying(text):
    return stock.busybox().plus(layer(member("text", text.encode())), Env=["GREETING=hello"])


def noise(seed, size_bytes):
    return Image((layer(member("noise", random.Random(seed).randbytes(size_bytes))),))


def written(registry, kind):
    return [path for method, path, *_ in registry.passed if method == "PUT" and f"/{kind}/" in path]


def layer_downloads(registry, image):
    return [registry.downloads_of(digest_of(each.blob)) for each in image.layers]


def test_a_list_is_pushed_in_parallel_and_a_second_run_does_only_what_is_left(host, registry, tmp_path):
    images = [saying(f"ordinary {number}") for number in range(3)]
    names = [registry.publish(f"ordinary:{number}", image) for number, image in enumerate(images)]
    late, prefix, own = (f"{host.registry}/{name}" for name in ("ordinary:late", "lazy", "elsewhere:own"))
    lines = ["\ufeff# a comment", "", late, names[0], f"{names[1]}  # why", f"{names[2]}\t{own}", names[0], "a b c"]
    (listing := tmp_path / "images").write_text("\r\n".join(lines))
    command = "template", "push", "--from-file", listing, "--to", prefix
    all_ask = threading.Barrier(len(names))

    def wait_for_the_others(exchange):
        if exchange.path.startswith("/v2/ordinary/manifests/") and exchange.status == 200:
            all_ask.wait(20 * host.scale)

    registry.interfere = wait_for_the_others
    first = host.cli(*command, "--json")
    assert (first.returncode, first.stderr.splitlines()[-1]) == (1, "3 of 5 images are pushed"), first.stderr
    assert json.loads(first.stdout) == [
        {"target": late, "destination": f"{prefix}/ordinary:late", "error": f"image {late} not found"},
        {"target": names[0], "destination": f"{prefix}/ordinary:0"},
        {"target": names[1], "destination": f"{prefix}/ordinary:1"},
        {"target": names[2], "destination": own},
        {"target": "a", "destination": None, "error": "its line has more than a source and a destination"},
    ]
    assert [layer_downloads(registry, image) for image in images] == [[1, 1]] * 3
    assert host.templates().keys() == {"base"}

    host.agentenv("gc")  # so that only the registry knows what is finished
    registry.publish("ordinary:late", saying("late"))
    registry.publish("ordinary:1", saying("moved"))
    listing.write_text("\n".join(lines[:-1]))
    registry.interfere, registry.passed = lambda _: None, []
    assert "4 of 4 images are pushed" in host.agentenv(*command, "--parallel=1")
    assert written(registry, "manifests") == [f"/v2/lazy/ordinary/manifests/{tag}" for tag in ("late", "1")]
    assert [layer_downloads(registry, image) for image in images] == [[1, 0]] * 3
    bases = [registry.registry.manifest(f"lazy/ordinary:{tag}")["layers"][1]["digest"] for tag in ("late", "1")]
    assert bases[0] == bases[1]

    assert run(host.create(f"{prefix}/ordinary:1"), "echo $GREETING $(cat /text)") == "hello moved\n"
    assert host.templates()[f"{prefix}/ordinary:1"]["residence"] == "lazy"


def test_an_image_that_was_half_sent_when_the_agent_died_is_not_converted_or_sent_again(host, registry, tmp_path):
    name = registry.publish("halfway:tars", image := noise("halfway", MIB))
    (listing := tmp_path / "images").write_text(f"{name} {host.registry}/halfway:lazy")
    halfway, release = threading.Event(), threading.Event()

    def hold_after_one_blob(exchange):
        if exchange.method == "HEAD" and written(registry, "blobs"):
            halfway.set()
            release.wait(60 * host.scale)

    registry.interfere = hold_after_one_blob
    body = {"image": name, "destination": f"{host.registry}/halfway:lazy"}
    host.api("POST", "/templates/copies", body).raise_for_status()
    host.wait(halfway.is_set, 60)
    host.restart_agent(crash=True)
    release.set()

    assert "1 of 1 images are pushed" in host.agentenv("template", "push", "--from-file", listing)
    sent = [parse_qs(urlsplit(path).query)["digest"][0] for path in written(registry, "blobs")]
    assert len(sent) == len(set(sent)) > 1
    assert layer_downloads(registry, image) == [1]


def test_a_second_run_joins_the_job_that_an_interrupted_one_left(host, registry):
    body = {"image": registry.publish("joined:tars", noise("joined", 1)), "destination": f"{host.registry}/joined:lazy"}
    release = threading.Event()
    registry.interfere = lambda _: release.wait(60 * host.scale)
    _, second = [host.api("POST", "/templates/copies", body).json() for _ in range(2)]
    release.set()
    status = "/templates/{templateID}/builds/{buildID}/status".format(**second)
    host.wait(lambda: host.api("GET", status).json()["status"] != "building", 60)
    progress = host.api("GET", status).json()
    assert (progress["status"], progress["logs"][0].startswith("The same work is under way")) == ("ready", True)
    assert len(written(registry, "manifests")) == 1


@pytest.mark.full
def test_a_long_list_leaves_only_its_last_few_images_on_the_host(host, registry, tmp_path):
    names = [registry.publish(f"long:{number}", noise(number, 4 * MIB)) for number in range(CACHED_IMAGES + 4)]
    (listing := tmp_path / "images").write_text("\n".join(names))
    before = host.stored_bytes()
    host.agentenv("template", "push", "--from-file", listing, "--to", f"{host.registry}/lazy")
    assert host.stored_bytes() - before < (CACHED_IMAGES + 2) * 4 * MIB


def test_an_image_is_never_its_own_destination_and_a_hidden_one_is_still_pushed_to(host, registry, tmp_path):
    name = registry.publish("itself:1", noise("itself", 1))
    lines = f"{name} {name}", f"{name} {host.registry}/hidden:1", f"{name} {host.registry}/a@{digest_of(b'')}"
    (listing := tmp_path / "images").write_text("\n".join(lines))
    registry.interfere = lambda each: each.status == 404 and "/manifests/" in each.path and each.answer(403)
    done = host.cli("template", "push", "--from-file", listing, "--json")
    itself, hidden, pinned = (outcome.get("error") for outcome in json.loads(done.stdout))
    assert ("is the image itself" in itself, hidden, "has a digest" in pinned) == (True, None, True)
    assert "hidden:1 for unfinished, since it cannot be read: access" in done.stderr
    assert written(registry, "manifests") == ["/v2/hidden/manifests/1"]
