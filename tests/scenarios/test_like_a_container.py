"""A guest looks to its programs as a container does."""

import re
from pathlib import Path

import pytest

from tests.hosts import internet
from tests.hosts.host import REPOSITORY
from tests.images import stock
from tests.images.docker import running_docker
from tests.images.oci import layer
from tests.images.tars import directory, member
from tests.scenarios.shell import run
from tests.scenarios.test_hibernation import is_hibernated, sleepy, wait_for_hibernation

pytestmark = pytest.mark.full_in_lab

THREADS = """
import threading
threading.stack_size(64 << 10)
for _ in range(1200):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print(threading.active_count())
"""
# A process in a cgroup and a network namespace of its own, as dockerd would leave it, with a link to the guest.
CONTAINER = """
set -e
mkdir -p /sys/fs/cgroup/docker/one
echo 0 >/sys/fs/cgroup/docker/one/cgroup.procs
ip netns add one
ip link add veth0 type veth peer name eth0 netns one
ip address add 172.17.0.1/24 dev veth0 && ip link set veth0 up
ip -netns one -batch - <<END
address add 172.17.0.2/24 dev eth0
link set lo up
link set eth0 up
route add default via 172.17.0.1
END
nsenter --net=/run/netns/one sh -c "$WORK" &
"""


def probed_image():
    files = layer(
        *map(directory, ("bin", "etc", "run")),  # Docker 20 makes unlisted folders private
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\nann:x:1000:100::/home/ann:/bin/sh\n"),
        member("etc/group", b"root:x:0:\nwheel:x:10:root,ann\nvideo:x:44:\nusers:x:100:\n"),
        directory("tmp", mode=0o1777),
        directory("run/daemon", uid=12, gid=34, mode=0o2755),
        member("run/daemon/state", b"state", uid=12, mode=0o640),
        member("probe", Path(__file__).with_name("container_probe.sh").read_bytes()),
    )
    settings = {"Env": ["SET=by the image"], "WorkingDir": "/work", "Volumes": {"/volume": {}}}
    return stock.busybox().plus(files, Cmd=["sh", "/probe"], **settings)


def facts(done):
    assert done.returncode == 0, done.stderr
    return dict(line.split(":", 1) for line in done.stdout.splitlines())


def documented_differences():
    section = (REPOSITORY / "docs/containers.md").read_text().partition("## What differs")[2].partition("\n## ")[0]
    return set(re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE))


@pytest.mark.full
def test_a_probe_prints_the_same_as_under_docker_but_for_what_the_manual_lists(
    host, registry, tmp_path_factory, record_property
):
    image, users = probed_image(), ("root", "ann", "ann:video", "4242")
    with running_docker(tmp_path_factory.mktemp("docker")) as docker:
        loaded = docker.load(image)
        theirs = {user: facts(docker("run", "--rm", "--user", user, loaded)) for user in users}
    name, allowed = registry.publish("probed:1", image), documented_differences()
    assert allowed < theirs["root"].keys()

    for own_capture in (False, True):
        if own_capture:
            host.agentenv("template", "prepare", name, "--own-capture")
        for user in users[: 2 if own_capture else None]:
            as_command = ("run", "--user", user, name, "sh", "/probe")
            ours = facts(host.cli(*(as_command if user == "ann" else ("process", "run", "--user", user, name))))
            assert ours | dict.fromkeys(allowed) == theirs[user] | dict.fromkeys(allowed), (user, own_capture)
    record_property("facts compared", len(theirs["root"]) - len(allowed))


def test_base_has_what_programs_expect_of_a_container_and_of_e2b(host, sandbox):
    script = """set -e
        python3 -IS -c 'import ensurepip, socket; socket.create_server(("", 80))'
        ping -c1 localhost >/dev/null
        grep -c '^proc /proc ' /etc/mtab
        test -e /.dockerenv -a "$(printenv HOSTNAME)" = "$(hostname)" -a -x /usr/sbin/adduser
        type bzip2 file jq less make patch pip ssh unzip wget xz >/dev/null
        ulimit -u; cat /sys/fs/cgroup/cgroup.subtree_control /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/pids.max"""
    *lines, tasks = run(sandbox, script).splitlines()
    assert lines == ["1", "unlimited", "cpuset cpu io memory pids"]
    assert int(tasks) > 6 * host.memory_mib
    load = "modprobe br_netfilter && cat /proc/sys/net/bridge/bridge-nf-call-iptables"
    assert run(sandbox, load, user="root") == "1\n"


@pytest.mark.full
def test_base_starts_many_threads_and_makes_accounts_and_virtual_environments(sandbox):
    assert run(sandbox, f"python3 -IS -c '{THREADS}'") == "1201\n"
    script = "adduser --disabled-password --comment '' ann && python3 -m venv /opt/venv && ls /opt/venv/bin/pip"
    assert run(sandbox, f"{script} && id -un ann", user="root").splitlines()[-2:] == ["/opt/venv/bin/pip", "ann"]


@pytest.mark.full
def test_a_container_that_computes_or_is_connected_to_the_outside_keeps_its_sandbox_awake(host):
    """The guest forwards nothing, so the packets of the one that is connecting go no further."""
    connect = "python3 -IS -c 'import socket, time; {}; time.sleep(1e6)'".format
    work = {
        "computing": "yes >/dev/null",
        "connecting": connect(f's = socket.create_connection(("{internet.FIRST}", 80))'),
        "talking to itself": connect(
            's = socket.create_server(("", 80)); c = socket.create_connection(("172.17.0.2", 80))'
        ),
    }
    sandboxes = {}
    for kind, command in work.items():
        sandboxes[kind] = sleepy(host, 3)
        run(sandboxes[kind], CONTAINER, user="root", envs={"WORK": command})
    wait_for_hibernation(host, sandboxes.pop("talking to itself"))
    wait_for_hibernation(host, sleepy(host, 3))
    assert [kind for kind, sandbox in sandboxes.items() if is_hibernated(host, sandbox)] == []
