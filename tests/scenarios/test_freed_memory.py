"""Pages that a restored guest frees take no live page with them."""

from contextlib import nullcontext

import pytest

from tests.hosts.keeper import Keeper
from tests.hosts.memory import MIB, Memory
from tests.scenarios.shell import run
from tests.scenarios.vmm import vmm_pid

pytestmark = pytest.mark.full


def test_freeing_much_memory_again_and_again_spares_the_rest(host, baseline, amount, record_property):
    memory_mib, freed_mib, rounds = amount(None, (1536, 1024, 10), lab=(None, (256, 64, 3)))

    def guest_bytes():
        return Memory.of(host).in_vmms("guest")

    with nullcontext("base") if memory_mib == host.memory_mib else baseline.template_of_its_own() as template:
        sandbox = host.create(template, memory_mb=memory_mib)
        keeper = Keeper.start(host, sandbox)
        keeper.grow(4096)
        sandbox.pause()
        sandbox.connect(timeout=3600)
        keeper.grow(4096)  # so that some of it is the memory image's, and some the VMM's own

        peak = 0
        for _ in range(rounds):
            run(sandbox, f"dd if=/dev/zero of=/dev/null bs={freed_mib}M count=1")
            peak = max(peak, guest_bytes())
        host.wait(lambda: peak - guest_bytes() > 0.7 * freed_mib * MIB, 90)
        counts = host.sh('wc -l <"/proc/$1/maps"; cat /proc/sys/vm/max_map_count', vmm_pid(host, sandbox))
        mappings, limit = map(int, counts.split())
        record_property("the VMM's mappings", mappings)
        assert mappings < limit * 3 // 4

        keeper.verify()
        sandbox.pause()
        sandbox.connect()
        keeper.verify()
