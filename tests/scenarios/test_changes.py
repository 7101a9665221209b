"""What a sandbox has changed, and its files, as the host reads them from its disk."""

import base64
import json
import os
from pathlib import Path

import httpx
import pytest
from e2b import TimeoutException

from tests.images import random_edits, stock
from tests.images.oci import layer
from tests.images.tars import directory, member, symlink
from tests.scenarios.shell import first_block, run

pytestmark = pytest.mark.full_in_lab

WRECK_FOLDER = """
import fcntl, os, struct, sys
request = bytearray(struct.pack("QQIII4x", 0, 4096, 0, 0, 1) + bytes(56))
fcntl.ioctl(os.open(sys.argv[1], os.O_RDONLY), 0xC020660B, request)  # FIEMAP
os.pwrite(os.open("/dev/vda", os.O_WRONLY), b"wreck", struct.unpack_from("Q", request, 40)[0] + 30)
"""


def changes(host, sandbox, **query):
    reply = host.api("GET", f"/sandboxes/{sandbox.sandbox_id}/changes", params=query)
    assert reply.status_code == 200, reply.text
    exact = [base64.b64decode(each["pathBase64"]) if "pathBase64" in each else each["path"] for each in reply.json()]
    return {os.fsdecode(path): each["kind"] for path, each in zip(exact, reply.json(), strict=True)}


def root(sandbox, command):
    return run(sandbox, f"set -e; {command}", user="root")


def test_random_edits_are_listed_as_the_guests_kernel_sees_them(host, sandbox, amount):
    """None is synced by the guest, and each round's capture is of another kind."""

    def edit(sandbox, seed):
        return json.loads(root(sandbox, f"python3 -IS /edits.py /top {seed} 25"))

    def expected(before, after):
        return {os.fsdecode(path): kind for path, kind in random_edits.differences(before, after, b"/top").items()}

    sandbox.files.write("/edits.py", Path(random_edits.__file__).read_text(), user="root")
    first = previous = edit(sandbox, 0)
    (child,) = sandbox.fork(count=1, timeout=3600)
    sandbox.kill()
    since = {}
    for seed in range(1, 1 + amount(2, 20, lab=(2, 4))):
        tree = edit(child, seed)
        if seed % 2:
            child.pause()
        assert changes(host, child) == expected(first, tree)
        assert changes(host, child, **since) == expected(previous, tree)
        assert host.states() == {child.sandbox_id: "paused" if seed % 2 else "running"}
        since, previous = {"since": child.create_snapshot().snapshot_id}, tree
        child.connect(timeout=3600)


def test_only_what_the_platform_wrote_is_left_out_and_nothing_else_can_hide(host, registry):
    files = directory("etc/profile.d"), member("sbin/modprobe")
    image = stock.busybox().plus(layer(*files, symlink("etc/resolv.conf", "../run/none")), WorkingDir="/new/work")
    body = {"templateID": registry.publish("task:1", image), "diskSizeMB": 20 << 10}
    body["attachedDrives"] = [{"driveID": "data", "readOnly": False}]
    sandbox = host.connect(host.api("POST", "/sandboxes", body).json()["sandboxID"])
    assert changes(host, sandbox) == {}
    assert "on the drive" in host.refusal("diff", sandbox.sandbox_id, "/mnt/data/x")

    root(sandbox, "echo '10.0.0.1 pypi.org # set by envd' >>/etc/hosts")
    root(sandbox, "echo : >>/etc/profile.d/00-agentenv.sh; chmod 4755 /.dockerenv; rm /bin/vi")
    root(sandbox, r"printf x >$(printf '/new/work/\377\033')")
    # A process that commits all the time leaves the journal in use at any capture.
    sandbox.commands.run("while :; do echo >>/busy; sync /busy; done", background=True, timeout=0)
    host.wait(lambda: changes(host, sandbox) and host.sql("SELECT 1 FROM cached_snapshots WHERE key GLOB 'replay *'"))
    assert host.agentenv("diff", sandbox.sandbox_id[:8]).splitlines() == [
        *("A /.dockerenv", "D /bin/vi", "A /busy", "A /etc/hosts", "A /etc/profile.d/00-agentenv.sh"),
        r"A /new/work/\xff\x1b",
    ]


def test_the_gateways_authority_is_left_out_and_nothing_can_hide_in_its_files(host, registry):
    bundle, profile = "/etc/ssl/certs/ca-certificates.crt", "/etc/profile.d/agentenv-gateway.sh"
    own = "/usr/local/share/ca-certificates/agentenv-gateway.crt"
    files = directory("etc/ssl"), directory("etc/ssl/certs"), member(bundle[1:], b"authority\n" * 25_000)
    image = stock.busybox().plus(layer(*files, symlink("etc/ssl/cert.pem", "certs/ca-certificates.crt")))
    network = {"rules": {"site.test": [{"transform": {"headers": {"A": "b"}}}]}}
    body = {"templateID": registry.publish("trusting:1", image), "network": network}
    sandbox = host.connect(host.api("POST", "/sandboxes", body).json()["sandboxID"])
    assert root(sandbox, f"grep -c BEGIN {bundle}") == "2\n"
    assert changes(host, sandbox) == {}

    root(sandbox, f"sed -i 's/^MII/MIJ/' {own} {bundle}; echo : >>{profile}")
    assert changes(host, sandbox) == {bundle: "modified", profile: "added", own: "added"}


def test_a_paused_sandbox_and_a_snapshot_are_read_and_a_wrecked_disk_is_the_workloads_fault(host, sandbox):
    def get(owner, rest, **query):
        return host.api("GET", f"{owner}/{rest}", params=query)

    block, own = first_block(sandbox, "/etc/passwd"), f"/sandboxes/{sandbox.sandbox_id}"
    root(sandbox, f"printf R | dd of=/dev/vda bs=4096 seek={block} conv=notrunc; mkdir /out; echo first >/out/file")
    sandbox.create_snapshot("team/saved")
    root(sandbox, "echo second >/out/file; ln -s /out/file /out/link")
    sandbox.pause()
    host.restart_agent(crash=True)

    assert changes(host, sandbox) == dict.fromkeys(["/out", "/out/file", "/out/link"], "added") | {
        "/etc/passwd": "modified"
    }
    assert host.agentenv("diff", "--snapshot", "team/saved", "/out") == "A /out\nA /out/file\n"
    listed = [(e["name"], e["type"], e["size"], e.get("target")) for e in get(own, "disk/entries", path="/out").json()]
    assert listed == [("file", "file", 7, None), ("link", "symlink", 9, "/out/file")]
    assert get(own, "disk/file", path="/out/link").content == b"second\n"
    assert get("/snapshots/team/saved", "disk/file", path="/out/file", offset=1, length=3).content == b"irs"
    statuses = [get(own, "disk/file", path=path).status_code for path in ("/absent", "/out", "relative")]
    assert [*statuses, get(own, "changes", since="absent").status_code] == [404, 400, 400, 404]
    assert host.states() == {sandbox.sandbox_id: "paused"}

    # The kernel has nothing more to write to that folder, so this stays.
    root(sandbox.connect(), f"sync; python3 -IS -c '{WRECK_FOLDER}' /out")
    for reply in (get(own, "changes"), host.api("POST", f"{own}/grade", {"paths": ["/out"]})):
        assert (reply.status_code, "is corrupt" in reply.text) == (422, True), reply.text
    assert host.states() == {sandbox.sandbox_id: "running"}


@pytest.mark.full
def test_the_start_outlasts_compaction_a_rollback_and_its_snapshots_deletion(host, sandbox):
    root(sandbox, "echo prepared >/prepared")
    rollout = host.create(prepared := sandbox.create_snapshot().snapshot_id)
    sandbox.kill()
    host.api("DELETE", f"/templates/{prepared}").raise_for_status()
    for number in range(20):
        root(rollout, f"echo >/step{number}")
        assert changes(host, rollout).keys() == {f"/step{each}" for each in range(number + 1)}
        if number == 1:
            early = rollout.create_snapshot().snapshot_id
    host.agentenv("gc")
    assert len(changes(host, rollout)) == 20
    host.agentenv("rollback", rollout.sandbox_id, early)
    assert changes(host, rollout).keys() == {"/step0", "/step1"}
    host.agentenv("rollback", rollout.sandbox_id, "base")
    assert changes(host, rollout) == {}


@pytest.mark.full
def test_what_a_guest_could_not_sync_before_its_pause_is_seen_all_the_same(host, sandbox):
    def is_deaf():
        try:
            return not sandbox.is_running(request_timeout=0.5 * host.scale)
        except (TimeoutException, httpx.TimeoutException):
            return True

    freeze = "/sys/fs/cgroup/envd/cgroup.freeze"
    deafen = f"sleep {0.2 * host.scale}; echo fix >/fix; echo 1 >{freeze}; sleep {4 * host.scale}; echo 0 >{freeze}"
    root(sandbox, f"({deafen}) >/dev/null 2>&1 &")
    host.wait(is_deaf)
    sandbox.pause()
    assert host.sql("SELECT count(*) FROM snapshots WHERE manifest ->> '$.memory.unsynced'") == [[1]]
    assert changes(host, sandbox) == {"/fix": "added"}
    assert host.api("GET", f"/sandboxes/{sandbox.sandbox_id}/disk/file?path=/fix").content == b"fix\n"
    assert host.states() == {sandbox.sandbox_id: "paused"}
