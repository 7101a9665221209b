"""Clients use a cluster while its nodes, its etcd members and its store fail. docs/testing.md describes the run."""

import os
import threading
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from random import Random

import pytest

from tests.chaos import faults, history
from tests.chaos.audit import Audit
from tests.chaos.checker import violations
from tests.chaos.client import Client
from tests.chaos.figures import figures
from tests.chaos.workload import Workload
from tests.cluster.clients import create_on
from tests.hosts.cluster import open_cluster
from tests.hosts.host import TIMEOUT_SCALE
from tests.scenarios.shell import at_once, run

pytestmark = [pytest.mark.vm, pytest.mark.full]

SEED = os.environ.get("AGENTENV_CHAOS_SEED", "1")
OPERATIONS = os.environ.get("AGENTENV_CHAOS_OPERATIONS")


def template_on(node, client):
    """A snapshot in which the guest's program runs."""
    sandbox = create_on(node)
    sandbox.files.write("/home/user/log.py", Path(__file__).with_name("log_in_guest.py").read_text())
    run(sandbox, "python3 -IS /home/user/log.py")
    assert client.append(node, sandbox.sandbox_id).succeeded
    (name,) = client.snapshot(node, sandbox.sandbox_id).made
    node.wait(lambda: node.api("GET", f"/snapshots/{name}?waitForStored=10").json()["stored"], 120)
    sandbox.kill()
    return name


def run_chaos(cluster, folder, is_enough, *, clients, sandboxes, faults_of_nodes):
    """Until every kind of fault has happened, and the calls that have succeeded are enough. Returns the history."""
    seen = history.History(late_s=30 * cluster.scale, rejoin_s=cluster.lost_after_s / 2)
    client, stop = Client(seen, patience_s=15 * cluster.scale), threading.Event()
    audit, trouble = Audit(cluster, seen, client), faults.Faults(cluster, seen, client.now)
    stacks = list({node.production: cluster.like(node) for node in cluster.nodes}.values())
    templates = dict(zip(at_once(lambda nodes: template_on(nodes[0], client), stacks), stacks, strict=True))
    workload = Workload(client, cluster.nodes, templates, sandboxes)
    kinds = {kind.name for kind in [*faults_of_nodes[0], *faults.OF_ETCD, faults.NO_QUORUM, *faults.OF_THE_STORE]}

    def work(random, stop):
        while not stop.is_set():
            workload.step(random)

    def is_done():
        has_had = {fault.name for fault in seen.faults}
        return has_had == kinds and is_enough([call for call in seen.calls if call.succeeded])

    actors = [lambda *given: trouble.of_nodes(*given, *faults_of_nodes), trouble.of_etcd, trouble.of_the_store]
    actors += [work] * clients
    try:
        with ThreadPoolExecutor(len(actors)) as pool:
            try:
                running = [pool.submit(actor, Random(f"{SEED} {at}"), stop) for at, actor in enumerate(actors)]
                while not (wait(running, 1, FIRST_EXCEPTION).done or is_done()):
                    pass
            finally:
                stop.set()
        for actor in running:
            actor.result()
        audit.run(workload.nodes_for)
    finally:
        (folder / "history.json").write_bytes(history.JSON.dump_json(seen, exclude_defaults=True))
    return seen


def check(seen, folder, record_property):
    for name, value in {"seed": SEED, **figures(seen)}.items():
        record_property(name, value)
        print(f"{name}: {value}")
    found = violations(seen)
    assert not found, "\n".join([*map(str, found), f"The history and the nodes' logs are in {folder}"])


def kinds_on(node, calls):
    """How many of each kind made or used the sandboxes that were made on that node."""
    there = {name for call in calls if call.node == node.id for name in call.made}
    return Counter(call.kind for call in calls if there.intersection([call.subject, *call.made]))


@pytest.mark.portable
def test_no_sandbox_runs_twice_none_that_is_stored_is_lost_and_nothing_leaks(tmp_path, record_property):
    def is_enough(calls):
        return len(calls) >= int(OPERATIONS or 2000) and {call.kind for call in calls} == set(history.KINDS)

    with open_cluster(tmp_path, full=True, separate_services=True) as cluster:
        sizes = {"clients": 8, "sandboxes": 18}
        seen = run_chaos(cluster, tmp_path, is_enough, **sizes, faults_of_nodes=(faults.OF_NODES, cluster.nodes))
        check(seen, tmp_path, record_property)


@pytest.mark.production
@pytest.mark.lab
@pytest.mark.timeout(3600 * TIMEOUT_SCALE)
def test_the_same_with_a_node_of_the_production_stack(tmp_path, record_property):
    def is_enough(calls):
        in_the_lab, needed = kinds_on(lab, calls), {history.APPEND, history.PAUSE, history.RESUME}
        return in_the_lab.total() >= int(OPERATIONS or 100) and in_the_lab.keys() >= needed

    kinds = [kind for kind in faults.OF_NODES if kind.name in ("agent killed", "node frozen", "node cut off")]
    with open_cluster(tmp_path, full=True, separate_services=True, with_lab=True) as cluster:
        lab = cluster.nodes[-1]
        seen = run_chaos(cluster, tmp_path, is_enough, clients=5, sandboxes=6, faults_of_nodes=(kinds, [lab]))
        calls = [call for call in seen.calls if call.succeeded and call.began < seen.healed_at]
        record_property("succeeded in the lab", dict(kinds_on(lab, calls)))
        check(seen, tmp_path, record_property)
