"""POST /sandboxes-cold: a boot straight from an image, with drives."""

import pytest
from e2b import CommandExitException, Sandbox

from tests.images import stock
from tests.images.oci import Image, layer
from tests.images.tars import member
from tests.scenarios.shell import run

DATA = Image((layer(member("set/sample", b"sample"), member("other", b"other")),))


def free_mib(sandbox, path):
    return int(run(sandbox, f"df -Pm {path}").split()[-3])


@pytest.mark.full_in_lab
def test_a_cold_start_has_its_size_and_drives_and_keeps_them_in_forks(host, registry, amount):
    data, cpus = registry.publish("data:1", DATA), amount(2, 2, lab=(1, 1))
    drives = [
        {"driveID": "readable", "source": {"image": data}, "subPath": "set"},
        {"driveID": "writable", "source": {"image": data}, "readOnly": False, "mountPath": "/a/copy"},
        {"driveID": "scratch", "readOnly": False, "diskSizeMB": 20 << 10},
    ]
    body = {"image": registry.publish("busybox:1", stock.busybox()), "attachedDrives": drives, "timeout": 3600}
    reply = host.api("POST", "/sandboxes-cold", body | {"cpuCount": cpus, "memoryMB": 320, "diskSizeMB": 40 << 10})
    assert reply.status_code == 201, reply.text
    sandbox = Sandbox.connect(reply.json()["sandboxID"], timeout=3600, **host.sdk_options())

    assert (run(sandbox, "nproc"), sandbox.get_info().memory_mb) == (f"{cpus}\n", 320)
    assert free_mib(sandbox, "/") > 38 << 10
    assert free_mib(sandbox, "/mnt/scratch") > 19 << 10
    assert run(sandbox, "cat /mnt/readable/* /a/copy/other") == "sampleother"
    with pytest.raises(CommandExitException, match="Read-only file system"):
        run(sandbox, "touch /mnt/readable/new")

    written = "/root/file /a/copy/other /mnt/scratch/file"
    run(sandbox, f"printf 1 | tee {written}")
    (child,) = sandbox.fork(timeout=3600)
    run(sandbox, f"printf 2 | tee {written}")
    assert run(child, f"sync; echo 3 >/proc/sys/vm/drop_caches; cat {written}") == "111"
    assert host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", {"memory": False}).status_code == 204
    assert run(sandbox.connect(), f"cat {written} /mnt/readable/sample") == "222sample"


@pytest.mark.portable
@pytest.mark.parametrize(
    ("change", "status", "reason"),
    [
        ({"diskSizeMB": 1024}, 400, "not shrink"),
        ({"image": "absent:1"}, 404, "not found"),
        ({"attachedDrives": [{"driveID": "d", "readOnly": False, "mountPath": "/proc/x"}]}, 400, "mountPath"),
        ({"attachedDrives": [{"driveID": "d", "source": {"image": "base"}, "subPath": "../x"}]}, 400, "subPath"),
        ({"attachedDrives": [{"driveID": "d", "source": {"image": "data:1"}, "subPath": "absent"}]}, 400, "absent"),
    ],
)
def test_a_cold_start_that_cannot_be_is_refused(host, registry, change, status, reason):
    registry.publish("hub/library/data:1", DATA)
    reply = host.api("POST", "/sandboxes-cold", {"image": "base"} | change)
    assert (reply.status_code, reason in reply.json()["message"]) == (status, True), reply.text
