"""A short pause stays on its node, unless it is needed elsewhere."""

import time

import pytest

from tests.cluster.clients import create_on, described, kept_on, pause_and_store, resume_on, verify


def test_pauses_that_resume_within_5_s_upload_nothing(cluster, nodes, count, record_property):
    def uploads():
        """Attempts too, and those that were deleted again."""
        lines = (line for node in nodes for line in node.api("GET", "/metrics").text.splitlines())
        return sorted(line for line in lines if 'operation="store"' in line), sorted(cluster.s3.keys())

    a, b, _ = nodes
    sandbox = create_on(a)
    before, pauses = uploads(), count(2, 100)
    for number in range(pauses):
        sandbox.pause()
        if number % 25 == 1:
            time.sleep(count(1, 4.5))
        assert b.api("POST", f"/sandboxes/{sandbox.sandbox_id}/resume", {"timeout": 3600}).json()["clientID"] == a.id
    assert uploads() == before
    record_property("pauses that uploaded nothing", pauses)


@pytest.mark.full
def test_a_resume_that_finds_its_node_full_goes_elsewhere_and_its_reads_are_noticed(nodes):
    a, b, c = nodes
    a.reload(capacity={"max_vms": 1}, store={"upload_paused_after_s": 3600})
    try:
        sandbox, keeper = kept_on(a)
        sandbox.pause()
        create_on(a)
        assert not described(b, sandbox)["stored"]
        started = time.time()
        reply = b.api("POST", f"/sandboxes/{sandbox.sandbox_id}/resume", {"timeout": 3600}).raise_for_status()
        (heir,) = (node for node in (b, c) if node.id == reply.json()["clientID"])
        verify(keeper, a)
        assert (heir.runtime / "blockd/last-fetch").stat().st_mtime > started
    finally:
        a.reload()


@pytest.mark.full
def test_an_upload_keeps_to_a_low_rate_and_arrives_whole(nodes):
    a, b, _ = nodes
    sandbox, keeper = kept_on(a)
    pause_and_store(a, sandbox)
    resume_on(a, sandbox).raise_for_status()
    keeper.grow(20 << 10)
    a.reload(store={"upload_mib_per_s": 4})
    try:
        sandbox.pause()
        started = time.monotonic()
        assert described(a, sandbox, 100)["stored"]
        assert time.monotonic() - started > 20 / 4 - 1
        resume_on(b, sandbox).raise_for_status()
        verify(keeper, b)
    finally:
        a.reload()
