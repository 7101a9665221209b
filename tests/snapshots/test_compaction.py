import math
import random

import pytest

from agentenv_host.plugin.manifest import Defaults, Manifest, Size
from agentenv_host.plugin.storage import Layer
from agentenv_host.snapshots import compaction

IMAGE = (Layer("image", 1),)
EMPTY = Manifest(
    layer_format="any", size=Size(cpu_count=1, memory_mib=128), disk_mib=1, defaults=Defaults(user="u"), image=IMAGE
)


@pytest.mark.parametrize(
    "size_of", [lambda rng, n: 1000, lambda rng, n: 2 ** rng.randrange(20), lambda rng, n: 2000 - n]
)
def test_chains_stay_short_and_in_order_and_bytes_are_copied_few_times(size_of):
    rng, manifest, added, copied, count = random.Random(1), EMPTY, 0, 0, 1000
    for number in range(count):
        layer = Layer(f"{number} ", size_of(rng, number))
        added += layer.stored_bytes
        manifest = manifest.changed(changes=(*manifest.changes, layer))
        if compaction.depth(manifest) > compaction.MAX_DEPTH:
            run = compaction.run_to_merge(manifest)
            merged = Layer("".join(part.id for part in run), sum(part.stored_bytes for part in run))
            copied += merged.stored_bytes
            manifest = compaction.with_merged(manifest, run, merged)
            assert compaction.depth(manifest) <= compaction.MAX_DEPTH // 2
    assert manifest.image == IMAGE
    assert "".join(layer.id for layer in manifest.changes).split() == [str(number) for number in range(count)]
    assert copied <= added * math.log2(count)


def test_a_snapshot_with_only_part_of_a_run_is_left_alone():
    a, b, c, other = (Layer(name, 1) for name in ("a", "b", "c", "other"))
    sibling = EMPTY.changed(changes=(a, b, other))
    assert compaction.with_merged(sibling, (a, b, c), Layer("abc", 3)) == sibling
