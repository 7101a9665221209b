"""A host on which an operator's commands can run as root: namespaces, with a private copy of this machine's system."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.hosts.cluster import plug_in
from tests.hosts.host import CACHE, REPOSITORY, TIMEOUT_SCALE
from tests.hosts.local import network_namespace

_BOOT = r"""
name=$1 repository=$2 cache=$3 systemctl=$4
hostname "$name"
cp /etc/resolv.conf /etc/hosts .  # which may be mounts, or links into /run
for folder in /etc /opt /root /usr /var/cache /var/lib /var/log /var/spool; do
    mkdir -p "upper$folder" "work$folder"
    mount -t overlay -o "lowerdir=$folder,upperdir=$PWD/upper$folder,workdir=$PWD/work$folder" overlay "$folder"
done
mount -t tmpfs -o mode=755 run /run
cp --remove-destination resolv.conf hosts /etc

# Agents on such hosts have homes of the same name, so they must not meet in the kernel.
mount -t tmpfs cgroups /sys/fs/cgroup
for device in /dev/kvm /dev/ublk-control; do
    [ ! -e "$device" ] || mount --bind /dev/null "$device"
done

mkdir -p home/cache settings /etc/agentenv /var/lib/agentenv /opt/agentenv-host
mount --bind settings /etc/agentenv
mount --bind home /var/lib/agentenv
mount --bind "$cache" /var/lib/agentenv/cache
mount --bind -o ro "$repository" /opt/agentenv-host
install "$systemctl" /usr/local/bin/systemctl
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d  # so that no package starts its service
echo up
sleep infinity & wait
"""


class Machine:
    def __init__(self, folder, name, namespace, address):
        self.folder, self.name, self.namespace, self.address = folder, name, namespace, address
        unshare = ["unshare", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        (CACHE / "guest").mkdir(parents=True, exist_ok=True)
        arguments = [name, REPOSITORY, CACHE / "guest", Path(__file__).with_name("systemctl_on_machine.sh")]
        argv = [*unshare, "bash", "-euc", _BOOT, "-", *arguments]
        self._init = subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE)
        with self._init.stdout as output:
            assert output.readline() == b"up\n"

    def start(self, script, *, downloads=False):
        """Only a script that `downloads` has this machine's network, and with it Debian's mirror."""
        assert self._init.poll() is None, f"{self.name} is off"
        own = Path(f"/proc/{self._init.pid}/ns")
        enter = ["nsenter", f"--mount={own}/mnt", f"--uts={own}/uts", f"--pid={own}/pid_for_children"]
        enter += [] if downloads else [f"--net={self.namespace}"]
        environment = (os.environ if downloads else {}) | {
            "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
            "HOME": "/root",
            "DEBIAN_FRONTEND": "noninteractive",
            "AGENTENV_TIMEOUT_SCALE": str(TIMEOUT_SCALE),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        argv = [*enter, "bash", "--norc", "-euo", "pipefail", "-c", script]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(argv, env=environment, text=True, **pipes)

    def sh(self, script, stdin="", *, downloads=False):
        process = self.start(script, downloads=downloads)
        output, errors = process.communicate(stdin, timeout=(600 if downloads else 90) * TIMEOUT_SCALE)
        assert process.returncode == 0, f"on {self.name}:\n{script}\n{output[-2000:]}{errors[-3000:]}"
        return output

    def power_off(self):
        """Its link goes first, so that nobody is told. All its processes die with their init."""
        if self._init.poll() is None:
            subprocess.run(["nsenter", f"--net={self.namespace}", "ip", "link", "delete", "lan"], check=True)
            self._init.kill()
            self._init.wait()

    def log(self):
        logs = self.folder.glob("upper/var/log/*.service.log")
        return "".join(f"== {self.name}: {path.name}\n{path.read_text(errors='replace')[-3000:]}" for path in logs)


@contextmanager
def open_machine(folder, name, switch, number):
    folder.mkdir()
    with network_namespace(folder / "netns") as namespace:
        machine = Machine(folder, name, namespace, plug_in(namespace, switch, number))
        try:
            yield machine
        finally:
            machine.power_off()
