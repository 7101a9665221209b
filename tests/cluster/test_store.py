"""The snapshot store under real agents."""

import json
import sys
from pathlib import Path

import pytest

from tests.cluster.clients import kept_on, pause_and_store, resume_on, verify
from tests.hosts.host import REPOSITORY

pytestmark = pytest.mark.full


def test_the_s3_store_passes_its_suite(cluster, nodes):
    pytest_there = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest"]
    suite = Path(__file__).with_name("bucket_conformance.py")
    report = nodes[0].run(
        "env", "-C", REPOSITORY, f"S3_SETTINGS={json.dumps(cluster.s3.settings)}", *pytest_there, suite
    )
    assert " passed" in report


def test_a_layer_is_sent_once_and_a_chain_of_fetched_layers_is_compacted(cluster, nodes):
    a, b, _ = nodes
    sandbox, keeper = kept_on(a)
    pause_and_store(a, sandbox)

    def layers():
        return {key for key in cluster.s3.keys() if key.startswith("layers/")}  # noqa: SIM118

    first = layers()
    for number in range(20):
        resume_on((b, a)[number // 12], sandbox).raise_for_status()
        keeper.grow(16, 16, sync=True)
        pause_and_store(a, sandbox)
        assert number or 0 < len(layers() - first) <= 2, "only its new disk and memory layers are added"
    a.wait(lambda: a.sql("SELECT max(depth) FROM snapshots")[0][0] <= 16)
    resume_on(a, sandbox).raise_for_status()
    verify(keeper, a)
