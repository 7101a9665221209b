"""A command in a sandbox, through the unmodified SDK."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import CommandExitException, FileNotFoundException

from tests.hosts.host import REPOSITORY
from tests.scenarios.shell import at_once, boot_mark, run


def test_the_snippet_in_the_readme_works(host):
    snippet = re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)[1]
    assert '.stdout == "42\\n"' in snippet
    subprocess.run([sys.executable, "-c", snippet], env=os.environ | host.client_environment(), check=True)


def test_sandboxes_are_restored_not_booted_and_have_their_own_kernel_and_network(host):
    first, second = host.create(), host.create()
    assert boot_mark(first) == boot_mark(second)

    run(first, "echo 7 > /proc/sys/vm/swappiness", user="root")
    assert run(second, "cat /proc/sys/vm/swappiness") == "60\n"
    host.empty_pool()
    namespaces = host.sh('stat -Lc %i "$1"/netns/*; stat -Lc %i /proc/self/ns/net', host.runtime).split()
    assert len(set(namespaces)) == 3


def test_eight_sandboxes_write_one_path_and_change_no_shared_layer(host):
    def checksums():
        script = 'cd "$1"; find layers -type f -perm 400 | sort | xargs cksum; cd "$2"/blockd/exports; '
        script += """for node in $(grep -h '"kind": "memory' *.json | grep -oP 'number": \\K\\d+'); do
            cksum <../fuse/$node; done"""
        return host.sh(script, host.home, host.runtime).splitlines()

    def write_and_read_back(number):
        sandbox = host.create()
        sandbox.files.write("/home/user/mine", f"sandbox {number}\n" * 1000)
        # Overwrite blocks of the base image too, and free some memory for the balloon to report.
        run(
            sandbox,
            f"echo {number} | dd of=/etc/issue conv=notrunc; sync; echo 1 >/proc/sys/vm/drop_caches",
            user="root",
        )
        return sandbox

    before = checksums()
    assert len(before) >= 5  # base, tools, the template's disk and memory layers, and its memory image
    sandboxes = at_once(write_and_read_back, range(8))
    for number, sandbox in enumerate(sandboxes):
        assert sandbox.files.read("/home/user/mine") == f"sandbox {number}\n" * 1000
        assert sandbox.files.read("/etc/issue").startswith(f"{number}\n")
    host.empty_pool()  # or the records of exports would change as they are being listed
    assert checksums() == before


@pytest.mark.portable
def test_output_streams_while_the_command_runs(sandbox):
    command = sandbox.commands.run("echo ready; read line; echo $line >&2; exit 3", background=True, stdin=True)
    assert next(iter(command))[0] == "ready\n"
    command.send_stdin("bye\n")
    with pytest.raises(CommandExitException) as ended:
        command.wait()
    assert (ended.value.exit_code, ended.value.stderr) == (3, "bye\n")


@pytest.mark.portable
def test_binary_files_go_in_and_out_unchanged(sandbox):
    content = os.urandom(3 << 20)
    sandbox.files.write("deep/er/blob", content)
    assert sandbox.files.read("/home/user/deep/er/blob", format="bytes") == content
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("/home/user/absent")


@pytest.mark.portable
def test_base_has_what_e2b_clients_expect(host):
    sandbox = host.create(envs={"GREETING": "it's $HOME"})
    assert run(sandbox, 'id -un; pwd; sudo id -un; echo "$GREETING"').split("\n") == [
        *("user", "/home/user", "root", "it's $HOME", "")
    ]
    assert len(run(sandbox, "type -P python python3 git curl ss pgrep").split()) == 6
    assert run(sandbox, "nproc") == "1\n"
    assert int(run(sandbox, "df --output=avail -BG / | tail -1 | tr -d G")) >= 10
    info = sandbox.get_info()
    assert (info.cpu_count, info.memory_mb) == (1, 512)


@pytest.mark.portable
def test_envd_outlives_attempts_to_kill_it_and_loads_modules_on_demand(sandbox):
    script = "pkill -9 python; kill -9 1; mkdir -p /o/{l,u,w,m}; "
    script += "mount -t overlay o -o lowerdir=/o/l,upperdir=/o/u,workdir=/o/w /o/m && stat -fc %T /o/m"
    assert run(sandbox, script, user="root") == "overlayfs\n"
    assert sandbox.is_running()


def test_the_guest_has_a_balloon(sandbox):
    assert re.search(r"virtio\d", run(sandbox, "ls /sys/bus/virtio/drivers/virtio_balloon"))


def test_a_guests_flush_reaches_the_saved_map(host, sandbox):
    """Only a flush writes it. The engine's own tests show that what it names is what a power cut leaves."""
    run(sandbox, "dd if=/dev/urandom of=file bs=1M count=1 conv=fsync")
    entries = host.sh('od -An -v -w4 -tu4 "$1"/layers/*.map | grep -vc " 0$"', host.home)
    assert int(entries) >= 256


def test_the_vmm_has_a_user_of_its_own_and_sees_only_its_own_files(host):
    host.create(), host.create()
    host.empty_pool()  # a spare's VMM has a jail too
    script = """for jail in "$1"/jails/*; do
        pid=$(pgrep -u "$(stat -c %u "$jail/work")")
        echo $(grep -E '^(Uid|CapEff|NoNewPrivs)' /proc/$pid/status) $(ls /proc/$pid/root/vm) \\
            $(test -e /proc/$pid/root$2 || echo no-home)
    done"""
    first, second = host.sh(script, host.runtime, Path(host.home, "state.db")).splitlines()
    empty_drives = "".join(f"drive{number}.disk " for number in range(1, 9)) if host.production else ""  # /dev/null
    pattern = rf"Uid: (\d{{10}})( \1){{3}} CapEff: 0+ NoNewPrivs: 1 {empty_drives}memory root.disk tools.disk no-home"
    assert re.fullmatch(pattern, first)[1] != re.fullmatch(pattern, second)[1]
