"""The lab: an emulated Debian host with systemd, ublk and a working /dev/kvm, since QEMU emulates AMD-V.

Stock Firecracker runs in it. The tests run outside, against two ports forwarded from loopback; the lab can
reach nothing but the tests' registry.
"""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

from agentenv_host.plugin import cpu
from agentenv_host.plugin.runtime import runtime_of
from tests.hosts import lab_image
from tests.hosts.host import TIMEOUT_SCALE, Host, free_ports
from tests.hosts.lab_kernel import build_kernel
from tests.hosts.lab_system import HAS_UBLK

# With more, the emulator's threads race and the lab's kernel dies. One runs a stale breakpoint while another patches
# the kernel, as KVM does for each VM; and each rewrites the first one's nested paging flag without a lock.
_PROCESSORS = "1"
# Without cx16, whose emulation in QEMU 7.2 can leave junk in the flags and crash the kernel's allocator.
_CPU = "EPYC,+svm,+npt,-cx16,check=off"


class Lab(Host):
    production = True
    has_ublk = HAS_UBLK
    emulated_twice = True
    memory_mib = 256
    scale = 10 * TIMEOUT_SCALE
    home = lab_image.HOME
    runtime = runtime_of(home)
    block_server_unit = "agentenv-blockd"
    registry = lab_image.REGISTRY

    def __init__(self, folder, tap=None):
        """`tap` is the open file of a tap device, which becomes its second link, `eth1`."""
        self._tap = tap
        self._console = folder / "console.log"
        self._kernel, self._initramfs = build_kernel(folder, (lab_image.FILES / "init").read_bytes())
        self.disk = lab_image.build_disk(folder, scale=self.scale, memory_mib=self.memory_mib)
        self._api_port, self._command_port, self._registry_port = free_ports(3)
        self.url = f"http://127.0.0.1:{self._api_port}"

    def power_on(self):
        forwards = f"hostfwd=tcp:127.0.0.1:{self._api_port}-:7480,hostfwd=tcp:127.0.0.1:{self._command_port}-:7479"
        forwards += f",guestfwd=tcp:{self.registry}-cmd:busybox nc 127.0.0.1 {self._registry_port}"
        forwards += f",hostfwd=udp:127.0.0.1:{self._command_port}-:9"
        clock = f"tsc_early_khz={cpu.timestamp_counter_khz()} tsc=reliable"
        taps = [self._tap.fileno()] if self._tap else []
        second_link = ["-netdev", f"tap,id=lan,fd={taps[0]}", "-device", "virtio-net-device,netdev=lan"] if taps else []
        self._qemu = subprocess.Popen(
            [
                *("qemu-system-x86_64", "-machine", "microvm,pit=on,pic=on,rtc=on", "-accel", "tcg,tb-size=1024"),
                *("-cpu", _CPU, "-smp", _PROCESSORS, "-m", "3072"),
                *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
                *("-serial", f"file:{self._console}", "-kernel", self._kernel, "-initrd", self._initramfs),
                *("-append", f"console=ttyS0 quiet panic=-1 reboot=t mitigations=off norandmaps net.ifnames=0 {clock}"),
                *("-drive", f"id=root,if=none,format=raw,cache=unsafe,file={self.disk}"),
                *("-device", "virtio-blk-device,drive=root"),
                *("-netdev", f"user,id=net,restrict=on,ipv6=off,{forwards}", "-device", "virtio-net-device,netdev=net"),
                *second_link,
            ],
            pass_fds=taps,
            stdin=subprocess.DEVNULL,
        )
        threading.Thread(target=self._prod, args=[self._qemu], daemon=True).start()
        self.wait(self._answers, 30, "the lab's boot")

    def _prod(self, qemu):
        """With a nested guest running, the lab can miss its timer's interrupt and stand still until any other."""
        with socket.socket(type=socket.SOCK_DGRAM) as prod:
            while qemu.poll() is None:
                prod.sendto(b".", ("127.0.0.1", self._command_port))
                time.sleep(1)

    def power_off(self):
        """Like pulling the plug: what the lab's kernel had not written is lost."""
        self._qemu.kill()
        self._qemu.wait()

    def pids(self):
        return [self._qemu.pid]

    def _answers(self):
        assert self._qemu.poll() is None, f"the lab stopped:\n{self._console.read_text(errors='replace')[-4000:]}"
        try:
            return self._exchange(["true"], timeout_s=1)
        except (OSError, ValueError):
            return None

    def _exchange(self, argv, timeout_s):
        with socket.create_connection(("127.0.0.1", self._command_port), timeout_s) as connection:
            connection.sendall(json.dumps(argv).encode() + b"\n")
            with connection.makefile() as replies:
                return subprocess.CompletedProcess(argv, *json.loads(replies.readline()))

    def listen_as_registry(self):
        return [socket.create_server(("127.0.0.1", self._registry_port))]

    def execute(self, argv):
        return self._exchange(argv, 60 * self.scale)

    def start_agent(self):
        self.run("systemctl", "start", "agentenv-host")

    def stop_agent(self, *, crash=False):
        """With its socket, or the next request would start it."""
        if crash:
            self.run("systemctl", "kill", "--signal=KILL", "agentenv-host")
        self.run("systemctl", "stop", "agentenv-host.socket", "agentenv-host")

    def reload(self, **tables):
        def count():
            return self.run("journalctl", "--unit=agentenv-host", "--output=cat").count("the settings have been")

        seen = count()
        text = lab_image.lab_config(scale=self.scale, memory_mib=self.memory_mib, pool=self.pool, **tables)
        self.sh('printf %s "$2" >"$1"; kill -HUP "$3"', lab_image.CONFIG, text, self.agent_pid())
        self.wait(lambda: count() > seen)

    def reconfigure(self, **tables):
        """For good. The agent is restarted."""
        text = lab_image.lab_config(scale=self.scale, memory_mib=self.memory_mib, **tables)
        self.sh('printf %s "$2" >"$1"; systemctl restart agentenv-host', lab_image.CONFIG, text)

    def restart_machine(self):
        self.power_off()
        self._boot()

    def reboot(self):
        """In good order. The emulator exits when the lab does."""
        self.run("systemd-run", "--quiet", "--on-active=1", "--timer-property=AccuracySec=1", "systemctl", "reboot")
        self._qemu.wait(60 * self.scale)
        self._boot()

    def _boot(self):
        self.power_on()
        self.wait(self.is_healthy, 60, "the start of the enabled units")

    @contextmanager
    def with_plugins(self, folder):
        self.sh('echo "PYTHONPATH=$1" >/etc/agentenv/environment', folder)
        try:
            self.restart_agent()
            yield
        finally:
            self.run("rm", "/etc/agentenv/environment")
            self.restart_agent()

    def replace_dead_agent(self):
        self.start_agent()  # waits for the one that systemd is starting

    def agent_pid(self):
        return int(self.run("systemctl", "show", "--property=MainPID", "--value", "agentenv-host"))

    def log(self):
        console = self._console.read_text(errors="replace")[-2000:]
        if self._qemu.poll() is not None:
            return f"the lab stopped with status {self._qemu.returncode}\n{console}"
        return self.run("journalctl", "--lines=60", "--no-pager", "--no-hostname") + console


@contextmanager
def lab(folder, tap=None):
    host = Lab(folder, tap)
    try:
        host.power_on()
        host.run("agentenv", "setup")  # the disk came from QEMU; its memory is made again for Firecracker
        host.run("agentenv", "install")
        host.run("sync")
        yield host
    finally:
        host.power_off()
        host.disk.unlink()
