"""This machine as the host. The agent runs in a network namespace of its own, on a socket that we pass in."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from agentenv_host.plugin import cpu, linux
from agentenv_host.plugin.runtime import runtime_of, tag_of
from agentenv_plugins.ext4.writer import format_image
from agentenv_plugins.supervisor.process_stat import ProcessStat
from tests.hosts.binaries import firecracker_for_tests
from tests.hosts.host import AGENTENV, Host, config_text, free_ports

DISK_BYTES = 24 << 30


def can_run_production():
    return cpu.kvm_check().met and Path("/dev/ublk-control").exists() and Path("/run/systemd/system").is_dir()


def inside(namespace, work):
    """Sockets that `work` makes stay in that network namespace."""

    def enter_and_work():
        with open(namespace) as file:
            linux.setns(file.fileno(), linux.CLONE_NEWNET)
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_work).result()


@contextmanager
def network_namespace(path):
    path.touch()
    subprocess.run(["unshare", f"--net={path}", "ip", "link", "set", "lo", "up"], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", path], check=True)


class LocalHost(Host):
    def __init__(self, folder, listener, *, production):
        self.production = production
        self.folder = folder
        self.home = folder / "home"
        self.runtime = runtime_of(self.home)
        self.block_server_unit = f"agentenv-blockd-{tag_of(self.home)}"
        self.url = "http://{}:{}".format(*listener.getsockname())
        self.namespace = folder / "netns"
        self._listener = listener
        self.inner_port = None
        """On which the agent also listens, in its own namespace."""
        self.lasting_settings = {}
        self._agent = None
        self.config = folder / "config.toml"
        (self._registry_port,) = free_ports(1)
        self.registry = f"127.0.0.1:{self._registry_port}"
        self._configure()
        self.environment = {
            "PATH": f"{AGENTENV.parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "AGENTENV_CONFIG": str(self.config),
        }

    def _configure(self, **tables):
        firecracker = firecracker_for_tests() if self.production else None
        options = {"production": self.production, "registry": self.registry, "firecracker_binary": firecracker}
        lasting = {"pool": self.pool} | self.lasting_settings
        tables = {name: lasting.get(name, {}) | tables.get(name, {}) for name in lasting | tables}
        self.config.write_text(config_text(self.home, scale=self.scale, **options, **tables))

    @contextmanager
    def configured(self, **tables):
        """The agent runs with these settings besides its own."""
        self._configure(**tables)
        try:
            self.restart_agent()
            yield
        finally:
            self._configure()
            self.restart_agent()

    def reconfigure(self, **tables):
        """For good. The agent is restarted."""
        self.lasting_settings = tables
        self._configure()
        self.restart_agent()

    def reload(self, **tables):
        """Returns what the agent logs about that."""
        self._configure(**tables)
        seen = len(self.whole_log())
        self._agent.send_signal(signal.SIGHUP)
        self.wait(lambda: "the settings " in self.whole_log()[seen:])
        return self.whole_log()[seen:]

    @contextmanager
    def with_plugins(self, folder, **tables):
        """The agent, and the commands run on the host, also find the packages in `folder`."""
        self.environment["PYTHONPATH"] = str(folder)
        with ExitStack() as undo:
            undo.callback(self.environment.pop, "PYTHONPATH", None)
            undo.enter_context(self.configured(**tables))
            undo.callback(self.environment.pop, "PYTHONPATH")
            undo.callback(self.clear)  # the next agent would refuse sandboxes of other providers
            yield

    def listen_as_registry(self):
        """Also outside the agent's namespace, where systemd starts the block server."""
        address = "127.0.0.1", self._registry_port
        return [inside(self.namespace, lambda: socket.create_server(address)), socket.create_server(address)]

    def execute(self, argv):
        argv = ["nsenter", f"--net={self.namespace}", *argv]
        return subprocess.run(argv, env=self.environment, capture_output=True, text=True)

    def start_agent(self):
        # The sockets go in as standard input and output, since a plain shell can name no descriptor above 9.
        activate = "exec 3<&0 4<&1 </dev/null >&2; LISTEN_PID=$$ LISTEN_FDS=$0 exec agentenv serve"
        with ExitStack() as files:
            log = second = files.enter_context((self.folder / "agent.log").open("a"))
            if self.inner_port:
                second = files.enter_context(
                    inside(self.namespace, lambda: socket.create_server(("", self.inner_port)))
                )
            self._agent = subprocess.Popen(
                ["nsenter", f"--net={self.namespace}", "sh", "-c", activate, "2" if self.inner_port else "1"],
                env=self.environment,
                stdin=self._listener,
                stdout=second,
                stderr=log,
            )
        self.wait(lambda: self._agent.poll() is not None or self.is_healthy(), 60)
        assert self._agent.poll() is None, self.log()

    def stop_agent(self, *, crash=False):
        if self._agent:
            agent, self._agent = self._agent, None
            agent.send_signal(signal.SIGKILL if crash else signal.SIGTERM)
            status = agent.wait(60 * self.scale)
            assert crash or status == 0, self.log()

    def replace_dead_agent(self):
        self.restart_agent(crash=True)

    def restart_machine(self):
        """The block server and the runtime folder go, which is all of ours that a reboot would take."""
        self.stop_agent()
        assert not self.runtime.exists()
        self.start_agent()

    def agent_pid(self):
        return self._agent.pid

    def pids(self):
        """Of the agent, and then of the VMMs and daemons that live, which are looked up only then."""
        if self._agent:
            yield self._agent.pid
        for record in (self.runtime / "processes").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError, ValueError):
                if not record.suffix and ProcessStat.of((recorded := ProcessStat.read(record)).pid) == recorded:
                    yield recorded.pid

    def whole_log(self):
        return (self.folder / "agent.log").read_text()

    def log(self):
        logs = [self.folder / "agent.log", *self.home.glob("logs/*.log")]
        return "\n".join(path.read_text(errors="replace")[-4000:] for path in logs if path.exists())

    def shut_down(self):
        """An agent that stops with no sandbox left takes its block server and its mounts with it."""
        if not self._agent or self._agent.poll() is not None:
            self.start_agent()
        self.clear()
        self.stop_agent()
        assert not self.runtime.exists(), f"the agent left {self.runtime} behind\n{self.log()}"


@contextmanager
def local_host(folder, *, production=False, small_disk=True):
    """With `small_disk` the home is a filesystem of its own, which a test may fill."""
    with ExitStack() as undo:
        host = LocalHost(folder, undo.enter_context(socket.create_server(("127.0.0.1", 0))), production=production)
        undo.enter_context(network_namespace(host.namespace))
        host.home.mkdir()
        if small_disk:
            image = folder / "home.ext4"
            format_image(image, DISK_BYTES)
            undo.callback(image.unlink)
            subprocess.run(["mount", "-o", "loop", image, host.home], check=True)
            undo.callback(subprocess.run, ["umount", "--lazy", host.home], check=True)
        # Outside the namespace, since the first setup on a machine downloads Debian's packages.
        # Setup gives no guest a way out, and so leaves the machine's networking alone.
        subprocess.run([AGENTENV, "setup"], env=os.environ | {"AGENTENV_CONFIG": str(host.config)}, check=True)
        undo.callback(host.shut_down)
        host.start_agent()
        yield host
