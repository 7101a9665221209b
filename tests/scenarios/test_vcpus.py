"""Guests with several vCPUs."""

import pytest

from tests.images import stock
from tests.scenarios.shell import run

# Each change of this setting rewrites code in the scheduler, which the pipe keeps running on the second vCPU.
PATCH_THE_KERNEL = """
taskset 2 sh -c 'yes | cat' >/dev/null 2>&1 &
taskset 1 sh -c 'for _ in $(seq 300); do
    echo 1 >/proc/sys/kernel/sched_schedstats && echo 0 >/proc/sys/kernel/sched_schedstats && echo patched
done'
"""


@pytest.mark.portable
def test_the_kernel_can_patch_code_that_another_vcpu_runs(host, registry):
    sandbox = host.create(registry.publish("busybox:1", stock.busybox()), cpu_count=2, memory_mb=320)
    assert run(sandbox, "nproc") == "2\n"
    assert run(sandbox, PATCH_THE_KERNEL, user="root").count("patched") == 300
