import random

import pytest

from agentenv_host.snapshots.cache import choose_evictions


@pytest.mark.parametrize("seed", range(50))
def test_the_oldest_unused_entries_go_until_the_rest_fit(seed):
    rng = random.Random(seed)
    sizes = {str(layer): rng.randint(1, 100) for layer in range(20)}
    entries = [(f"entry {number}", set(rng.sample(sorted(sizes), rng.randint(1, 4)))) for number in range(12)]
    in_use, limit = set(rng.sample(sorted(sizes), rng.randint(0, 12))), rng.randint(0, 1000)

    def used_without(keys):
        return sum(sizes[layer] for layer in set().union(*(layers for key, layers in entries if key not in keys)))

    evicted = choose_evictions(entries, sizes, in_use, limit)
    unused = [key for key, layers in entries if not layers <= in_use]
    assert evicted == unused[: len(evicted)]
    assert used_without(evicted) <= limit or evicted == unused
    assert not evicted or used_without(evicted[:-1]) > limit
