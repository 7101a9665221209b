"""A host with the real API, database, jail, block server and network, whose VMM is a stand-in that answers at once."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.hosts.host import API_KEY, CACHE, toml_text
from tests.hosts.local import LocalHost, network_namespace
from tests.hosts.plugins import lay_out
from tests.hosts.release import build_release, install_release

_HERE = Path(__file__).parent


class StandInHost(LocalHost):
    guest_cache = CACHE / "guest"

    def _configure(self, **tables):
        """Only settings that the first release has. The rest, the pool's among them, have their defaults."""
        own = {
            "agent": {"home": str(self.home), "cache": str(self.guest_cache), "api_key": API_KEY},
            "providers": {"supervisor": "process", "vmm": "stand-in", "storage": "fuse"},
            "firecracker": {"binary": str(self.folder / "vmm")},
            "sandboxes": {"memory_mib": 128},
            "capacity": {"disk_overcommit": 10_000},
        }
        self.config.write_text(toml_text(own, self.lasting_settings | tables))

    def use_release(self):
        wheel, self.guest_cache = build_release()
        commands = install_release(wheel, self.folder / "venv")
        self.environment["PATH"] = f"{commands}{os.pathsep}{self.environment['PATH']}"
        self._configure()

    def upgrade(self):
        """The agent alone, from the first release."""
        self.stop_agent()
        self.environment["PATH"] = self.environment["PATH"].partition(os.pathsep)[2]
        self.start_agent()


@contextmanager
def stand_in_host(folder, *, released=False, like=None):
    """With `released`, the agent and its daemons are those of the first release.

    `like` is a stopped host whose home is copied, which is quicker than a setup.
    """
    folder.mkdir()
    compiler = ["gcc", "-std=gnu11", "-O2", "-static", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*compiler, _HERE / "vmm.c", "-o", folder / "vmm"], check=True)
    with ExitStack() as undo:
        listener = undo.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        host = StandInHost(folder, listener, production=False)
        undo.enter_context(network_namespace(host.namespace))
        host.home.mkdir()
        (plugins := folder / "plugins").mkdir()
        lay_out(host, plugins, _HERE / "stand_in_plugin.py")
        host.environment["PYTHONPATH"] = str(plugins)
        if released:
            host.use_release()
        if like:
            host.sh('cp -al "$1"/{layers,guest} "$2"; cp -a "$1"/state.db* "$2"', like.home, host.home)
        else:  # outside the namespace, since the first setup on a machine downloads Debian's packages
            subprocess.run(["agentenv", "setup"], env=os.environ | host.environment, check=True)
        undo.callback(host.shut_down)
        host.start_agent()
        assert (str(folder / "venv") in Path(f"/proc/{host.agent_pid()}/cmdline").read_text()) == released
        yield host
