"""What a crash left of many half-made sandboxes does not keep the next agent from serving."""

import time

import pytest

from agentenv_host.plugin.runtime import tag_of
from agentenv_plugins.netns.host_rules import link_name
from tests.scenarios.shell import run

pytestmark = pytest.mark.full

CLAIM_SLOTS = """
    WITH RECURSIVE wanted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM wanted WHERE n < CAST(? AS INTEGER))
    INSERT INTO slots SELECT n, 'left' || n, platform FROM wanted, slots WHERE number = 0
"""
BUILD_NETWORKS = """
    cd "$1"; shift; slot=0
    for link; do
        slot=$((slot + 1))
        mkdir -p jails/$slot/work; : >netns/$slot
        unshare --net=netns/$slot ip tuntap add tap0 mode tap
        ip link add "$link" up type veth peer name uplink netns "$PWD/netns/$slot"
    done
"""


def test_the_api_is_up_in_seconds_and_every_leftover_goes(host, baseline, sandbox, amount, record_property):
    count, before = amount(None, 500, lab=(None, 50)), baseline.surplus()
    host.stop_agent(crash=True)
    host.sql(CLAIM_SLOTS, count)
    host.sh(BUILD_NETWORKS, host.runtime, *(link_name(tag_of(host.home), slot + 1) for slot in range(count)))

    started_at = time.monotonic()
    host.start_agent()
    assert run(sandbox, "echo adopted") == "adopted\n"
    waited_s = time.monotonic() - started_at
    record_property(f"start-up with {count} leftovers", f"{waited_s:.1f} s")
    assert waited_s < 20 * host.scale
    host.wait(lambda: host.sql("SELECT number FROM slots") == [[0]] and not baseline.surplus() - before, 60)
