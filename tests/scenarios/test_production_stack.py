"""What only Firecracker, ublk and systemd can show."""

import re

import pytest

from tests.scenarios.shell import run

pytestmark = pytest.mark.production


def test_a_sandbox_is_firecracker_on_a_ublk_disk_in_a_unit(host, sandbox):
    unit = f"agentenv-vm-{sandbox.sandbox_id}.service"
    status = host.run("systemctl", "status", "--no-pager", unit)
    assert "active (running)" in status
    assert "Transient: yes" in status
    assert f"/agentenv.slice/{unit}" in status
    pid = re.search(r"Main PID: (\d+) \(firecracker\)", status)[1]

    descriptors = host.run("ls", "-l", f"/proc/{pid}/fd")
    assert "kvm-vcpu" in descriptors
    assert "/vm/root.disk" in descriptors
    number = host.run("stat", "-c", "%Hr:%Lr", f"/proc/{pid}/root/vm/root.disk").strip()
    device = host.run("readlink", f"/sys/dev/block/{number}").strip().rpartition("/")[2]
    assert re.fullmatch(r"ublkb\d+", device)

    def sectors_written():
        return int(host.run("cat", f"/sys/block/{device}/stat").split()[6])

    before = sectors_written()
    sandbox.files.write("/home/user/a.py", "print(6 * 7)" + "\n" * 65536)
    assert run(sandbox, "sync; python3 -S a.py") == "42\n"
    assert sectors_written() - before >= 128
    assert host.execute(["sh", "-c", f": >>/proc/{pid}/root/vm/memory"]).returncode != 0


def test_stopping_its_unit_ends_a_sandbox(host, sandbox):
    host.run("systemctl", "stop", f"agentenv-vm-{sandbox.sandbox_id}")
    host.wait(lambda: host.api("GET", f"/sandboxes/{sandbox.sandbox_id}").status_code == 404)


def test_guests_carry_on_when_the_block_server_is_killed(host, sandbox, keeper):
    keeper.grow(256, 256, sync=True)
    keeper.grow(256, 256)
    # Programs that have not run yet, so that their pages come from the disk and the memory image.
    writer = sandbox.commands.run(
        "until [ -e stop ]; do dd if=/dev/urandom of=a bs=64k count=2 conv=fsync status=none; "
        "dd if=a iflag=direct bs=64k status=none | cmp - a || exit 1; echo -n .; done; git --version",
        background=True,
        timeout=0,
    )
    next(iter(writer))

    def server_pid():
        return host.run("systemctl", "show", "--property=MainPID", "--value", host.block_server_unit)

    killed = server_pid()
    host.run("systemctl", "kill", "--signal=KILL", host.block_server_unit)
    keeper.grow(2048, 256, sync=True)
    sandbox.files.write("stop", "")
    assert "git version" in writer.wait().stdout
    assert server_pid() != killed

    keeper.verify()
    assert "I/O error" not in run(sandbox, "dmesg", user="root")
    sandbox.pause()
    sandbox.connect()
    keeper.verify()


def test_doctor_finds_the_production_stack(host):
    report = host.run("agentenv", "doctor")
    assert {"host: ready", "supervisor: systemd", "vmm: firecracker", "storage: ublk"} <= set(report.splitlines())
