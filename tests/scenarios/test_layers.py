"""What images become, how much room they take, and what is evicted."""

import hashlib
import random

import pytest
from e2b import CommandExitException

from tests.hosts.files import sealed_layers
from tests.images import stock
from tests.images.oci import layer
from tests.images.tars import member
from tests.images.trees import check_disk, random_image
from tests.scenarios.shell import run

pytestmark = pytest.mark.portable

MIB = 1 << 20


def variant(image, number, own_bytes):
    return image.plus(
        layer(member("number", b"%d" % number), member("own", random.Random(number).randbytes(own_bytes)))
    )


def test_a_pushed_image_exports_to_the_tree_that_umoci_makes(host, registry, amount, tmp_path):
    for seed in range(1000, 1000 + amount(1, 10, lab=(1, 1))):
        image, folder = random_image(seed), tmp_path / str(seed)
        host.agentenv("template", "pull", registry.publish("random:tars", image), "--name", "random")
        host.agentenv("template", "push", "random", f"{host.registry}/random:pushed")
        folder.mkdir()
        files = []
        for number, pushed in enumerate(registry.registry.manifest("random:pushed")["layers"]):
            assert pushed["annotations"]["containerd.io/snapshot/overlaybd/blob-digest"] == pushed["digest"]
            files.append(folder / str(number))
            files[-1].write_bytes(registry.registry.blob("random", pushed["digest"]))
        assert len(files) == 1 + len(image.layers)  # the empty filesystem comes first
        host.agentenv("layer", "export", *files, "-o", folder / "disk")
        check_disk(folder / "disk", image, folder)
    assert "sent" not in host.agentenv("template", "push", "random", f"{host.registry}/random:again")


@pytest.mark.full
def test_ten_images_on_one_base_store_it_once(host, registry, tmp_path, record_property):
    base, own_bytes, before = stock.debian(), 2 * MIB, host.stored_bytes()
    host.agentenv("template", "pull", registry.publish("shared:base", base))
    base_bytes = host.stored_bytes() - before
    names = [registry.publish(f"shared:{number}", variant(base, number, own_bytes)) for number in range(10)]
    (tmp_path / "images").write_text("\n".join(names))
    host.agentenv("template", "pull", "--from-file", tmp_path / "images")
    host.agentenv("template", "rm", f"{host.registry}/shared:base")

    ratio = (host.stored_bytes() - before) / (base_bytes + 10 * own_bytes)
    record_property("ten images over the base and their own files", f"{ratio:.3f}, base {base_bytes >> 20} MiB")
    assert 1 <= ratio <= 1.1
    assert len(host.templates()) == 11


@pytest.mark.full
def test_images_run_one_after_another_through_a_smaller_cache(host, registry, amount, sandbox, record_property):
    """`sandbox` keeps the memory of the base template in use, and so in the cache."""
    count, fitting = amount((4, 2), (30, 10), lab=(None, None))
    names = [registry.publish(f"many:{number}", variant(stock.busybox(), number, 32 * MIB)) for number in range(count)]

    def use(number):
        used = host.create(names[number])
        assert run(used, "cat /number") == str(number)
        used.kill()
        return host.stored_bytes() - before

    before = host.stored_bytes()
    limit_mib = fitting * use(0) >> 20
    with host.configured(templates={"cache_mib": limit_mib}):
        peak = max(use(number) for number in range(1, count))
        record_property(f"{count} images", f"at most {peak >> 20} MiB, in a cache of {limit_mib} MiB")
        assert peak <= limit_mib * MIB
        residences = [host.templates()[name]["residence"] for name in names]
        assert residences == sorted(residences), "the least recently used go first"
        assert (residences[0], residences[-1]) == ("evicted", "local")
        assert fitting - 2 <= residences.count("local") <= fitting
        use(0)


def test_what_exists_nowhere_else_is_never_evicted(host, registry, sandbox, tmp_path):
    host.agentenv("template", "import", variant(stock.busybox(), 1, MIB).write_layout(tmp_path), "--name", "imported")
    paused = host.create(pulled := registry.publish("pulled:1", variant(stock.busybox(), 2, MIB)))
    paused.files.write("/written", " and written")
    paused.pause()
    host.agentenv("template", "rm", pulled)
    registry.interfere = lambda exchange: exchange.answer(404)
    with host.configured(templates={"cache_mib": 0}):
        host.wait_for_collection()
        assert run(host.create("imported"), "cat /number") == "1"
        assert run(paused.connect(), "echo 3 >/proc/sys/vm/drop_caches; cat /number /written") == "2 and written"


@pytest.mark.full
def test_a_layer_that_is_cut_short_fails_its_own_readers_and_never_gives_zeros(host, registry):
    size = 16 * MIB
    damaged, spared = (registry.publish(f"cut:{number}", variant(stock.busybox(), number, size)) for number in (1, 2))
    bystander, before = host.create(spared), sealed_layers(host)
    host.agentenv("template", "pull", damaged)
    (own_layer,) = (path for path, length in sealed_layers(host).items() if path not in before and length > size)
    reader = host.create(damaged)
    host.run("truncate", f"--size={size // 2}", own_layer)

    for sandbox in (reader, host.create(damaged)):
        with pytest.raises(CommandExitException, match="Input/output error"):
            run(sandbox, "cat /own >/copy")
        assert random.Random(1).randbytes(size).startswith(sandbox.files.read("/copy", format="bytes"))
    digest = hashlib.md5(random.Random(2).randbytes(size)).hexdigest()
    for sandbox in (bystander, host.create(spared)):
        assert run(sandbox, "md5sum /own").split()[0] == digest
