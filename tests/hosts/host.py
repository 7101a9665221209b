"""What tests can do with a host, wherever it is."""

import atexit
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import contextmanager
from pathlib import Path

import e2b_code_interpreter
import httpx
from e2b import Sandbox, Volume

from tests.hosts import internet
from tests.hosts.files import allocated_bytes

REPOSITORY = Path(__file__).parents[2]
CACHE = REPOSITORY / ".cache"
AGENTENV = Path(sys.executable).with_name("agentenv")
API_KEY = "e2b_" + "5eed" * 10
DOCKER_CONFIG = "docker.json"
SMALL_POOL = {"slots": 2, "vmms": 1, "loaded": 1}
"""Each test begins with an empty pool, and would spend more on filling the usual one than on its own work."""
TIMEOUT_SCALE = float(os.environ.get("AGENTENV_TIMEOUT_SCALE", "1"))
"""The one setting that every deadline of the tests, and of the agents under test, is multiplied by."""


def eventually(condition, seconds, what=""):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds:g} s: {what or condition}"
        time.sleep(0.05)
    return value


def free_ports(count):
    """They stay bound, so the kernel gives them to nobody else. A server that sets SO_REUSEADDR can listen on them."""
    holders = [socket.socket() for _ in range(count)]
    for holder in holders:
        atexit.register(holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    return [holder.getsockname()[1] for holder in holders]


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def toml_text(tables, more):
    """The keys in `more` replace those in `tables`."""
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in (table | more.get(name, {})).items())
        for name, table in ({name: {} for name in more} | tables).items()
    )


def config_text(home, *, scale, production, registry, memory_mib=512, firecracker_binary=None, has_ublk=True, **more):
    """The providers are named, so that a host that lacks one fails rather than use another. `more` has tables."""
    supervisor, vmm = ("systemd", "firecracker") if production else ("process", "qemu")
    storage = "ublk" if production and has_ublk else "fuse"
    tables = {
        "agent": {"home": str(home), "cache": str(CACHE / "guest"), "api_key": API_KEY, "timeout_scale": scale},
        "providers": {"supervisor": supervisor, "vmm": vmm, "storage": storage},
        "sandboxes": {"memory_mib": memory_mib},
        "pool": SMALL_POOL,
        "netns": {"dns_servers": [internet.RESOLVER], "open_private_ranges": [internet.OPENED_RANGE]},
        "firecracker": {"binary": str(firecracker_binary)} if firecracker_binary else {},
        "oci": {
            "docker_config": str(home / DOCKER_CONFIG),
            "mirrors": {"docker.io": f"{registry}/hub"},
            "plain_http": [registry],
            "retries": 1,
            "guest_patience_s": 0,
        },
        "templates": {"own_capture_after": 0, "image_metadata_key": "image", "aliases": {"e2bdev/base": "base"}},
    }
    return toml_text(tables, more)


class Host(ABC):
    production: bool
    emulated_twice = False
    """Guests run under two layers of emulation, so tests use smaller counts and sizes."""
    memory_mib = 512
    scale = TIMEOUT_SCALE
    pool = SMALL_POOL
    url: str
    home: Path
    runtime: Path
    block_server_unit: str
    registry: str
    """Where the host finds the tests' registry, which is also its mirror of Docker Hub."""

    @abstractmethod
    def listen_as_registry(self) -> list[socket.socket]:
        """What connects to `registry` on the host arrives at these."""

    @abstractmethod
    def execute(self, argv) -> subprocess.CompletedProcess:
        """Run as root on the host, with `agentenv` on the PATH and configured as the agent is."""

    @abstractmethod
    def start_agent(self): ...

    @abstractmethod
    def stop_agent(self, *, crash=False): ...

    @abstractmethod
    def reload(self, **tables):
        """Give the running agent these settings besides its own."""

    @abstractmethod
    def replace_dead_agent(self): ...

    @abstractmethod
    def restart_machine(self):
        """Lose all that a reboot loses. No sandbox may be running."""

    @abstractmethod
    def agent_pid(self) -> int: ...

    @abstractmethod
    def log(self) -> str:
        """The end of what the agent and the block server have said."""

    @property
    def has_ublk(self):
        """A host that lacks it has a kernel on which guests do not outlast the block server either."""
        return self.production

    def run(self, *argv):
        done = self.execute([str(word) for word in argv])
        assert done.returncode == 0, f"{argv} gave {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def sh(self, script, *arguments):
        return self.run("bash", "-euc", script, "bash", *arguments)

    def restart_agent(self, *, crash=False):
        self.stop_agent(crash=crash)
        self.start_agent()

    def resize_pool(self, sizes):
        self.pool = sizes
        self.reload()
        self.empty_pool()

    @contextmanager
    def pool_of(self, slots, vmms=0, loaded=0):
        usual = self.pool
        self.resize_pool({"slots": slots, "vmms": vmms, "loaded": loaded})
        try:
            yield
        finally:
            self.resize_pool(usual)

    def wait(self, condition, seconds=20, what=""):
        return eventually(condition, seconds * self.scale, what)

    def sql(self, statement, *values):
        program = (
            "import json, sqlite3, sys; db = sqlite3.connect(sys.argv[1], timeout=60, isolation_level=None); "
            "print(json.dumps(db.execute(sys.argv[2], sys.argv[3:]).fetchall()))"
        )
        return json.loads(self.run("python3", "-IS", "-c", program, self.home / "state.db", statement, *values))

    def pid_of(self, name):
        """Of a program that the agent's supervisor runs."""
        if self.production:
            return int(self.run("systemctl", "show", "--property=MainPID", "--value", name))
        return int(self.run("cat", self.runtime / "processes" / name).split()[0])

    def wait_for_collection(self):
        """Until a pass of the collector that looked at the layers after this call is deleting what it found.

        Only for a small catalog, where every pass lists the layers.
        """
        litter = self.home / f"layers/{uuid.uuid4()}.lsmt"
        self.run("touch", litter)
        self.api("POST", "/sandboxes", {"templateID": "absent"})  # any use of the catalog wakes it
        self.wait(lambda: self.execute(["test", "-e", str(litter)]).returncode, 60)

    def is_healthy(self):
        try:
            return httpx.get(f"{self.url}/health", timeout=2, trust_env=False).is_success
        except httpx.TransportError:
            return False

    # As a client.

    def client_environment(self):
        return {
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_VOLUME_API_URL": self.url,
            "E2B_DOMAIN": "sandbox.invalid",
            "E2B_API_KEY": API_KEY,
            "AGENTENV_URL": self.url,
            "AGENTENV_API_KEY": API_KEY,
        }

    def sdk_options(self):
        options = {"api_url": self.url, "sandbox_url": self.url, "domain": "sandbox.invalid", "api_key": API_KEY}
        return options | {"request_timeout": 120 * self.scale}

    def create(self, template="base", **options):
        return Sandbox.create(template, **{"timeout": 3600} | options | self.sdk_options())

    def interpreter(self, template=None, **options):
        return e2b_code_interpreter.Sandbox.create(template, **{"timeout": 3600} | options | self.sdk_options())

    def connect(self, sandbox_id):
        return Sandbox.connect(sandbox_id, timeout=3600, **self.sdk_options())

    def volume(self, name, **fields):
        """A new one. Its content calls find their address in the environment, as E2B_VOLUME_API_URL."""
        made = self.api("POST", "/volumes", {"name": name} | fields).raise_for_status().json()
        return Volume(made["volumeID"], name, made["token"], domain="sandbox.invalid")

    def api(self, method, path, body=None, **options):
        options = {"headers": {"X-API-Key": API_KEY}, "timeout": 120 * self.scale, "json": body} | options
        return httpx.request(method, self.url + path, trust_env=False, **options)

    def cli(self, *arguments, stdin="", **environment):
        environment = os.environ | self.client_environment() | environment
        return subprocess.run([AGENTENV, *arguments], input=stdin, env=environment, capture_output=True, text=True)

    def agentenv(self, *arguments):
        """It must succeed. Returns all that it printed."""
        done = self.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def set_up_extra(self, name, memory_mib=768):
        """Such as `docker`. Its image is built on this machine, wherever the host is."""
        with tempfile.NamedTemporaryFile("w") as config:
            print(toml_text({"agent": {"cache": str(CACHE / "guest")}}, {}), file=config, flush=True)
            done = self.cli(f"setup-{name}", f"--memory-mib={memory_mib}", AGENTENV_CONFIG=config.name)
        assert done.returncode == 0, done.stderr

    def refusal(self, *arguments):
        """It must fail with a message, which is returned."""
        done = self.cli(*arguments)
        assert done.returncode == 1, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr.partition("Error: ")[2]

    def node(self):
        return self.api("GET", "/nodes/self").raise_for_status().json()

    def spares(self):
        """How many have reached each stage, once the agent has stopped making them and clearing slots."""
        pool = self.wait(lambda: not (pool := self.node()["pool"])["busy"] and pool, 120, "the pool settles")
        return pool["slots"], pool["vmms"], pool["loaded"]

    def empty_pool(self):
        """All that the host then has belongs to its sandboxes, or is shared."""
        self.api("DELETE", "/nodes/self/pool").raise_for_status()

    def ending(self, sandbox):
        """Waits for it."""
        path = f"/sandboxes/{sandbox.sandbox_id}/ending"
        self.wait(lambda: self.api("GET", path).status_code != 409, what="the sandbox's end")
        return self.api("GET", path).raise_for_status().json()

    def states(self):
        listed = self.api("GET", "/v2/sandboxes?limit=1000").raise_for_status().json()
        return {item["sandboxID"]: item["state"] for item in listed}

    def templates(self):
        return {item["names"][0]: item for item in self.api("GET", "/v2/templates?limit=1000").json()}

    def stored_bytes(self):
        """Of all layers and fetched chunks, once what nothing needs has gone."""
        for _ in range(2):  # the second pass begins when the first has deleted all
            self.wait_for_collection()
        return allocated_bytes(self, self.home / "layers", self.home / "chunks")

    def clear(self):
        """Delete all but the base template, and the shared guest of its size."""
        for sandbox in self.api("GET", "/v2/sandboxes?limit=1000").json():
            self.api("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
        for snapshot in self.api("GET", "/snapshots?limit=1000").json():
            self.api("DELETE", f"/templates/{snapshot['snapshotID']}")
        while (secrets := self.api("GET", "/secrets")).is_success and secrets.json():  # the release has none
            for secret in secrets.json():
                self.api("DELETE", f"/secrets/{secret['secretID']}")
        if (webhooks := self.api("GET", "/events/webhooks")).is_success:
            for webhook in webhooks.json():
                self.api("DELETE", f"/events/webhooks/{webhook['id']}")
        for volume in listed.json() if (listed := self.api("GET", "/volumes")).is_success else ():
            self.api("DELETE", f"/volumes/{volume['volumeID']}")
        for name in self.templates().keys() - {"base"}:
            self.api("DELETE", f"/templates/{name if ':' in name.rpartition('/')[2] else f'{name}:default'}")
        usual = json.dumps({"cpu_count": 1, "memory_mib": self.memory_mib}, separators=(",", ":"))
        self.sql("DELETE FROM cached_snapshots WHERE key GLOB 'guest *' AND key NOT GLOB ?", f"guest {usual} *")
        self.api("POST", "/nodes/self/gc")
