"""Many sandboxes at once, as at the start of a training step."""

import hashlib
import random

import pytest

from agentenv_host.cli import diagnosis
from agentenv_plugins.netns import limits as network
from agentenv_plugins.ublk_overlaybd import limits as storage
from tests.hosts.footprint import footprints
from tests.hosts.proxy_workers import start_all_workers
from tests.scenarios.shell import at_once, run
from tests.scenarios.vmm import vmm_pid

ALLOWED_BY_DOCTOR = {
    ("agent", "descriptors"): diagnosis.FILES_PER_SANDBOX,
    ("block server", "descriptors"): storage.FILES_PER_SANDBOX,
    ("network daemon", "descriptors"): network.FILES_PER_SANDBOX,
}


@pytest.mark.full_in_lab
def test_all_are_live_at_once_and_each_gets_an_upload_a_command_and_a_kill(host, amount, record_property):
    def upload_and_check(sandbox):
        content = random.Random(sandbox.sandbox_id).randbytes(256 << 10)
        sandbox.files.write("task", content)
        assert run(sandbox, "sha256sum task") == f"{hashlib.sha256(content).hexdigest()}  task\n"

    count = amount(8, 150, lab=(3, 3))
    with host.create() as first:
        start_all_workers(host, first)
    host.spares()  # so that both counts include a full pool, and no slot that is half made or half cleared
    before = footprints(host)
    sandboxes = at_once(lambda _: host.create(), range(count))
    at_once(upload_and_check, sandboxes)
    assert host.node()["sandboxCount"] == count

    host.spares()
    during = footprints(host)
    each = {(who, what): (during[who][what] - before[who][what]) / count for who in before for what in before[who]}
    record_property(f"for each of {count}", {" ".join(key): round(value, 1) for key, value in each.items()})
    assert {key: each[key] for key, allowed in ALLOWED_BY_DOCTOR.items() if each[key] > allowed} == {}

    assert at_once(lambda sandbox: sandbox.kill(), sandboxes) == [True] * count
    endings = {ending["sandboxID"]: ending for ending in host.api("GET", "/endings?limit=1000").json()}
    fates = {(ending["reason"], ending["ioError"]) for ending in (endings[each.sandbox_id] for each in sandboxes)}
    assert fates == {("killed", None)}


@pytest.mark.portable
def test_a_vm_without_a_cgroup_gives_way_to_the_agent(host, sandbox):
    pid = vmm_pid(host, sandbox)
    assert set(host.run("ps", "-L", "-o", "nice=", pid).split()) == {"10"}
    assert host.sh('[ ! -e "$1" ] || grep -v "nice 10$" "$1" || :', f"/proc/{pid}/autogroup") == ""
