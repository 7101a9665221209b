"""Any image starts on one booted guest, with any drives, and nothing inside shows how it started."""

import json
import re

import pytest
from e2b import CommandExitException, Sandbox, Template, wait_for_file

from agentenv_host.plugin.server_timing import milliseconds_in
from tests.hosts.keeper import Keeper
from tests.images import stock
from tests.images.oci import Image, layer
from tests.images.tars import directory, member, symlink
from tests.scenarios.shell import run

DATA = Image((layer(member("set/sample", b"sample"), member("other", b"other")),))
INSIDE = """
    cat /proc/mounts /etc/resolv.conf /proc/cmdline; ls / /dev /sys/block /sys/fs/cgroup/envd
    cat /sys/block/vda/size /proc/1/cgroup; readlink /proc/1/root /proc/1/cwd
    stat -c '%n %F %u:%g %a' /run /run/* /run/*/*
    test "$(cat /etc/hostname)" = "$E2B_SANDBOX_ID"
"""


def create(host, template, **body):
    """Its create must have booted nothing, which takes far longer than any other phase."""
    reply = host.api("POST", "/sandboxes", {"templateID": template, "timeout": 3600, **body})
    assert reply.status_code == 201, reply.text
    assert "boot" not in milliseconds_in(reply.headers["Server-Timing"])
    return Sandbox.connect(reply.json()["sandboxID"], timeout=3600, **host.sdk_options())


def captures(host):
    """How many templates have a capture of their own."""
    return host.sql("SELECT count(*) FROM cached_snapshots WHERE key GLOB 'memory *'")[0][0]


def free_mib(sandbox, path):
    return int(run(sandbox, f"df -Pm {path}").split()[-3])


def test_an_image_that_has_never_run_starts_without_a_boot_and_stores_nothing(host, registry):
    name = registry.publish("busybox:1", stock.busybox())
    host.agentenv("template", "pull", name)
    stored, before = host.stored_bytes(), captures(host)

    sandbox = create(host, name)
    run(sandbox, "echo first >/kept; echo first >/dev/shm/kept")
    snapshot_id = sandbox.create_snapshot().snapshot_id
    (child,) = sandbox.fork(timeout=3600)
    run(sandbox, "echo second | tee /kept /dev/shm/kept")
    sandbox.pause()
    read = "sync; echo 3 >/proc/sys/vm/drop_caches; cat /kept /dev/shm/kept"
    assert [run(each, read) for each in (child, sandbox.connect())] == ["first\nfirst\n", "second\nsecond\n"]
    host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/rollback", {"snapshotID": snapshot_id}).raise_for_status()
    assert run(sandbox, read) == "first\nfirst\n"

    for each in (sandbox, child):
        each.kill()
    host.api("DELETE", f"/templates/{snapshot_id}").raise_for_status()
    host.empty_pool()
    assert captures(host) == before
    assert host.stored_bytes() - stored <= 1 << 20


@pytest.mark.full_in_lab
def test_the_guest_looks_the_same_whichever_way_it_started(host, registry):
    files = layer(
        directory("run/daemon", uid=12, gid=34, mode=0o2750),
        member("run/daemon/state", b"state", uid=12, mode=0o640),
        symlink("run/daemon/link", "/absent"),
        symlink("proc", "/etc"),
    )
    name = registry.publish("busybox:1", stock.busybox().plus(files))
    shared = run(create(host, name), INSIDE)
    assert "/run/daemon directory 12:34 2750\n" in shared
    assert "/run/daemon/state regular file 12:0 640\n" in shared

    host.agentenv("template", "prepare", name, "--own-capture")
    assert run(create(host, name), INSIDE) == shared
    booted = host.api("POST", "/sandboxes-cold", {"image": name}).raise_for_status().json()["sandboxID"]
    assert run(Sandbox.connect(booted, **host.sdk_options()), INSIDE) == shared


def test_starts_that_alternate_between_images_see_no_byte_of_the_other(host, registry, amount):
    """The two have the same layout, so a stale block would be a valid one, with the other's letter."""
    names = {
        letter: registry.publish(
            f"letter:{letter}", stock.busybox().plus(layer(member("own", letter.encode() * 65536)))
        )
        for letter in "ab"
    }
    for number in range(amount(6, 200, lab=(2, 200))):
        letter = "ab"[number % 2]
        with create(host, names[letter]) as sandbox:
            seen = run(sandbox, f"tr -d {letter} </own | wc -c; wc -c </own; ls /left 2>&1; echo x >/left; sync")
        assert re.fullmatch(r"0\n65536\n.*No such file or directory\n", seen), (number, seen)


def test_a_create_has_its_drives_and_its_larger_disk_and_a_fork_keeps_them(host, registry):
    data = registry.publish("data:1", DATA)
    drives = [
        {"driveID": "scratch", "readOnly": False, "diskSizeMB": 20 << 10, "mountPath": "/a/scratch"},
        {"driveID": "readable", "source": {"image": data}, "subPath": "set"},
    ]
    name = registry.publish("busybox:1", stock.busybox())
    sandbox = create(host, name, attachedDrives=drives, diskSizeMB=40 << 10)

    assert (free_mib(sandbox, "/") > 38 << 10, free_mib(sandbox, "/a/scratch") > 19 << 10) == (True, True)
    assert run(sandbox, "cat /mnt/readable/sample; echo; ls /sys/block") == "sample\nvda\nvdb\nvdc\nvdd\n"
    assert "nobarrier" not in run(sandbox, "cat /proc/mounts")
    with pytest.raises(CommandExitException):  # even root, on the device itself
        run(sandbox, "blockdev --setrw /dev/vdd; dd if=/dev/zero of=/dev/vdd bs=4096 count=1 conv=fsync")

    run(sandbox, "printf 1 | tee /file /a/scratch/file")
    (child,) = sandbox.fork(timeout=3600)
    run(sandbox, "printf 2 | tee /file /a/scratch/file")
    read = "sync; echo 3 >/proc/sys/vm/drop_caches; cat /file /a/scratch/file /mnt/readable/sample"
    assert [run(each, read) for each in (child, sandbox)] == ["11sample", "22sample"]


@pytest.mark.full_in_lab
def test_a_template_with_a_start_command_takes_drives_and_keeps_its_processes(host, registry):
    template = (
        Template()
        .from_template("base")
        .set_start_cmd("echo $$ >/dev/shm/pid; touch /dev/shm/up; exec sleep infinity", wait_for_file("/dev/shm/up"))
    )
    Template.build(template, "served", cpu_count=1, memory_mb=host.memory_mib, **host.sdk_options())
    with host.create() as writer:
        writer.files.write("/home/user/note", "from a snapshot")
        writer.create_snapshot("notes")
    host.create("notes").kill()
    drives = [
        {"driveID": "notes", "source": {"image": "notes"}, "subPath": "home/user"},
        {"driveID": "copy", "source": {"image": "served"}, "readOnly": False},
    ]
    sandbox = create(host, "served", attachedDrives=drives, diskSizeMB=30 << 10)
    check = "cat /proc/$(cat /dev/shm/pid)/comm /mnt/notes/note; touch /mnt/copy/new"
    assert run(sandbox, check, user="root") == "sleep\nfrom a snapshot"
    assert free_mib(sandbox, "/") > 28 << 10

    keeper = Keeper.start(host, sandbox)
    keeper.grow(64, 64)
    snapshot_id = sandbox.create_snapshot().snapshot_id
    later = create(host, snapshot_id, attachedDrives=[{"driveID": "more", "readOnly": False}])
    keeper.copy(later.sandbox_id).verify()
    assert (
        run(later, "ls /mnt/copy/new /mnt/notes/note; ls /mnt/more") == "/mnt/copy/new\n/mnt/notes/note\nlost+found\n"
    )

    too_many = [{"driveID": f"d{number}", "readOnly": False} for number in range(5)]
    for template_id, asked, status, reason in (
        ("served", too_many, 409, "4 read-only drives and 4 others"),
        (snapshot_id, drives[:1], 400, "already has a drive at '/mnt/notes'"),
    ):
        reply = host.api("POST", "/sandboxes", {"templateID": template_id, "attachedDrives": asked})
        assert (reply.status_code, reason in reply.json()["message"]) == (status, True), reply.text


@pytest.mark.portable
@pytest.mark.full
def test_more_drives_of_one_kind_than_a_restore_has_room_for_are_booted_with(host):
    drives = [{"driveID": f"d{number}", "readOnly": False} for number in range(5)]
    reply = host.api("POST", "/sandboxes", {"templateID": "base", "attachedDrives": drives}).raise_for_status()
    assert host.agentenv("exec", reply.json()["sandboxID"], "ls", "/mnt").split() == [f"d{n}" for n in range(5)]


@pytest.mark.portable
def test_a_template_that_is_started_often_gets_a_capture_of_its_own(host, registry):
    name, before = registry.publish("busybox:1", stock.busybox()), captures(host)
    host.reload(templates={"own_capture_after": 3})
    try:
        for _ in range(2):
            create(host, name).kill()
        assert captures(host) == before
        create(host, name).kill()
        host.wait(lambda: captures(host) == before + 1, 120)
    finally:
        host.reload()
    sandbox = create(host, name)
    own = "SELECT count(*) FROM sandboxes JOIN cached_snapshots USING (snapshot_id) WHERE key GLOB 'memory *'"
    assert (host.sql(own), run(sandbox, "echo alive")) == ([[1]], "alive\n")


@pytest.mark.portable
def test_a_size_is_prepared_ahead_by_a_command(host, registry):
    assert json.loads(host.cli("template", "prepare", "--memory-mib", "320", "--json").stdout)["memoryMB"] == 320
    sandbox = create(host, registry.publish("busybox:1", stock.busybox()), memoryMB=320)
    assert 240 < int(run(sandbox, "grep MemTotal /proc/meminfo").split()[1]) >> 10 <= 320


@pytest.mark.portable
@pytest.mark.full
def test_a_size_is_prepared_ahead_by_a_setting(host):
    with host.configured(templates={"prepared_sizes": [{"cpu_count": 2, "memory_mib": 320}]}):
        host.stop_agent()
        host.run("agentenv", "setup")
        host.start_agent()
        assert run(create(host, "base", cpuCount=2, memoryMB=320), "nproc") == "2\n"


def test_an_image_whose_disk_cannot_be_mounted_is_refused(host, registry):
    host.agentenv("template", "pull", name := registry.publish("spoilt:1", stock.busybox()))
    with create(host, name) as sandbox:
        run(sandbox, "sync; echo u >/proc/sysrq-trigger; until grep -q '^/dev/vda / ext4 ro' /proc/mounts; do :; done")
        run(sandbox, "dd if=/dev/zero of=/dev/vda bs=4096 count=1 oflag=direct")
        path = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
        host.api("POST", path, {"name": "spoilt", "memory": False}).raise_for_status()

    for body, disk in (
        ({"templateID": "spoilt"}, "the root disk"),
        ({"templateID": name, "attachedDrives": [{"driveID": "d", "source": {"image": "spoilt"}}]}, "the drive for"),
    ):
        reply = host.api("POST", "/sandboxes", body)
        assert (reply.status_code, f"cannot mount {disk}" in reply.json()["message"]) == (400, True), reply.text
    assert host.states() == {}
