"""When memory or disk runs out, the sandbox's owner can tell whose it was."""

import json
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
from e2b import CommandExitException, SandboxException

from tests.hosts.disk import filled
from tests.scenarios.shell import run

HOG = "dd if=/dev/zero of=/dev/null bs={}M count=1 iflag=fullblock"


@pytest.mark.full_in_lab
def test_a_command_that_the_guests_oom_killer_ends_says_so(host, sandbox):
    hogs = " & ".join([HOG.format(host.memory_mib // 2)] * 3).replace("count=1", "count=1000000")
    with pytest.raises(CommandExitException) as raised:
        run(sandbox, f"{hogs} & wait -n; status=$?; kill $(jobs -p); exit $status")
    assert raised.value.exit_code == 137
    assert "out of memory" in raised.value.error

    assert run(sandbox, "sh -c 'cat /proc/self/oom_score_adj'") == "0\n"
    with pytest.raises(CommandExitException) as raised:
        run(sandbox, "kill -9 $$")
    assert raised.value.error == "signal: killed"


@contextmanager
def squeezed(host, unit):
    """The VMM may take no more memory than it has, or 16 MiB more."""
    if host.production:
        held = int(host.run("systemctl", "show", "--property=MemoryCurrent", "--value", unit))
        host.run("systemctl", "set-property", "--runtime", unit, f"MemoryMax={held + (16 << 20)}")
        yield
        return
    first_version = Path("/sys/fs/cgroup/memory").is_dir()
    group = Path("/sys/fs/cgroup/memory" if first_version else "/sys/fs/cgroup", unit)
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if first_version else "memory.max")).write_text("16M")
        (group / ("memory.swappiness" if first_version else "memory.swap.max")).write_text("0")
        (group / "cgroup.procs").write_text(str(host.pid_of(unit)))
        yield
    finally:
        host.clear()
        group.rmdir()


@pytest.mark.full_in_lab
def test_a_vm_that_the_hosts_oom_killer_ends_is_the_hosts_fault(host, sandbox):
    with squeezed(host, f"agentenv-vm-{sandbox.sandbox_id}"):
        with pytest.raises(SandboxException, match="reason=host_oom host_fault=true"):
            run(sandbox, HOG.format(host.memory_mib // 2))
        assert host.ending(sandbox)["reason"] == "host_oom"


@pytest.mark.full_in_lab
def test_the_hosts_disk_fills_under_running_guests(host, sandbox, keeper):
    keeper.grow(256, 256, sync=True)
    snapshot_id, at_snapshot = sandbox.create_snapshot().snapshot_id, keeper.copy()
    doomed, reader, paused = sandbox.fork(count=3, timeout=3600)
    paused.pause()
    # Once a commit of its journal has failed, ext4 refuses reads too. This one will commit nothing.
    run(reader, "fsfreeze --freeze /", user="root")

    def io_error(sandbox_id):
        return json.loads(host.agentenv("inspect", "--json", sandbox_id))["ioError"]

    with filled(host, leaving_mib=0):
        for writer in (sandbox, doomed):
            # Through a block device's cache, the guest may learn of the failure late.
            run(writer, "dd if=/dev/zero of=big bs=1M count=16 conv=fsync || :")
            assert "lack of space" in host.wait(lambda: io_error(writer.sandbox_id))  # noqa: B023
        assert keeper.ask("memory") == keeper.memory
        assert zlib.crc32(reader.files.read("/home/user/kept", format="bytes")) == keeper.disk[0]
        assert io_error(reader.sandbox_id) is None
        assert doomed.kill()

    ending = host.ending(doomed)
    assert (ending["reason"], ending["hostFault"]) == ("killed", True)
    assert "lack of space" in ending["ioError"]
    at_snapshot.copy(paused.connect().sandbox_id).verify()
    assert io_error(paused.sandbox_id) is None
    host.agentenv("rollback", sandbox.sandbox_id, snapshot_id)
    at_snapshot.verify()
    assert io_error(sandbox.sandbox_id) is None


@pytest.mark.portable
def test_a_fork_just_after_an_io_error_inherits_it(host, sandbox):
    with filled(host, leaving_mib=0):
        run(sandbox, "dd if=/dev/zero of=big bs=1M count=1 oflag=direct || :")
    (child,) = sandbox.fork()
    child.kill()
    assert host.ending(child)["hostFault"]
