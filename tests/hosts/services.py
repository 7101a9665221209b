"""A real etcd, of one member or several, and a real S3 server, each on an address that the caller has made."""

import base64
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress

import httpx

from agentenv_plugins.debian.build_cache import cached
from tests.hosts.binaries import pip
from tests.hosts.host import CACHE, TIMEOUT_SCALE, eventually, free_ports
from tests.hosts.local import inside

SEAWEEDFS, MOTO = "seaweedfs=4.18", "moto[server]~=5.2"
PASSWORD = "etcd's password"
ACCESS = {"access_key_id": "tests", "secret_access_key": "the tests' secret"}
BUCKET = "snapshots"
_WITH_OWN_TMP = 'mount -t tmpfs own /tmp; mkdir -p "$0"; mount --no-canonicalize --bind . "$0"; exec "$@"'
_OUR_KEYS = {"key": "L2FnZW50ZW52Lw==", "range_end": "L2FnZW50ZW52MA=="}  # from /agentenv/ to /agentenv0


class _Server:
    argv: list
    environment = None

    def __init__(self, folder, namespace, address):
        folder.mkdir()
        self.folder, self.namespace, self.address = folder, namespace, address
        self._process = None

    def start(self):
        self.launch()
        self.wait_until_ready()

    def launch(self):
        with (self.folder / "log").open("a") as log:
            argv = ["nsenter", f"--net={self.namespace}", *self.argv]
            self._process = subprocess.Popen(argv, cwd=self.folder, env=self.environment, stdout=log, stderr=log)

    def wait_until_ready(self):
        def answers():
            assert self._process.poll() is None, (self.folder / "log").read_text()[-3000:]
            with suppress(httpx.TransportError):
                return inside(self.namespace, self._is_ready)

        eventually(answers, 120 * TIMEOUT_SCALE, type(self).__name__)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def run(self, *argv):
        subprocess.run(["nsenter", f"--net={self.namespace}", *argv], check=True)

    def freeze(self):
        """The kernel still accepts its connections, and nothing answers them."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)


def _make_certificate(folder, address):
    """It is the authority's and everyone's on the subnet. etcd's gateway refuses one with a common name."""
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subnet = ",".join(f"IP:{address.rpartition('.')[0]}.{number}" for number in range(1, 20))
    names = ["-subj", "/O=tests", "-addext", f"subjectAltName={subnet}"]
    subprocess.run([*request, *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


class Etcd(_Server):
    """If `guarded`, it wants TLS, a client's certificate, and the password of a user who has only our keys."""

    def __init__(self, folder, namespace, address, *, guarded=True, ports=(2379, 2380)):
        super().__init__(folder, namespace, address)
        self.url, self.peer_url = f"http://{address}:{ports[0]}", f"http://{address}:{ports[1]}"
        self.settings, self._tls, self._options = {"etcd": [self.url]}, True, []
        if guarded:
            self.guard(*_make_certificate(folder, address))

    @property
    def argv(self):
        urls = [f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"]
        return ["etcd", "--data-dir=default.etcd", *urls, f"--listen-peer-urls={self.peer_url}", *self._options]

    def guard(self, certificate, key):
        self.url = self.url.replace("http:", "https:")
        self._options += [f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}"]
        self._options += ["--client-cert-auth", "--bcrypt-cost=4"]
        self._tls = ssl.create_default_context(cafile=certificate)
        self._tls.load_cert_chain(certificate, key)
        self.settings |= {"authority": certificate, "etcd_certificate": certificate, "etcd_key": key}
        self.settings |= {"etcd": [self.url], "etcd_user": "node", "etcd_password": PASSWORD}

    def be_one_of(self, members):
        peers = ",".join(f"{member.folder.name}={member.peer_url}" for member in members)
        self._options += [f"--name={self.folder.name}", f"--initial-cluster={peers}"]
        self._options.append(f"--initial-advertise-peer-urls={self.peer_url}")

    @property
    def is_new(self):
        return not (self.folder / "default.etcd").exists()

    def start(self):
        is_new = self.is_new
        super().start()
        if is_new:
            self.add_users()

    def add_users(self):
        for user in ("root", "node") if "etcd_user" in self.settings else ():
            self.call("auth/user/add", name=user, password=PASSWORD)
            self.call("auth/role/add", name=user)
            self.call("auth/user/grant", user=user, role=user)
            if user == "node":
                self.call("auth/role/grant", name=user, perm={"permType": "READWRITE", **_OUR_KEYS})
                self.call("auth/enable")

    def is_leader(self):
        """One that is dead or frozen is not, and nor is one that has lost its quorum."""

        def ask():
            return httpx.get(f"{self.url}/metrics", verify=self._tls, trust_env=False, timeout=TIMEOUT_SCALE).text

        with suppress(httpx.TransportError):
            return "etcd_server_is_leader 1" in inside(self.namespace, ask).splitlines()
        return False

    def wipe(self):
        self.kill()
        shutil.rmtree(self.folder / "default.etcd")

    def delete_our_keys(self):
        self.call("kv/deleterange", self._log_in(), **_OUR_KEYS)

    def keys(self):
        items = self.call("kv/range", self._log_in(), keys_only=True, **_OUR_KEYS).get("kvs", [])
        return {base64.b64decode(item["key"]).decode() for item in items}

    def _log_in(self):
        return {"Authorization": self.call("auth/authenticate", name="node", password=PASSWORD)["token"]}

    def call(self, method, headers=None, **request):
        def post():
            return httpx.post(
                f"{self.url}/v3/{method}", json=request, headers=headers, verify=self._tls, trust_env=False
            )

        return inside(self.namespace, post).raise_for_status().json()

    def _is_ready(self):
        return httpx.get(f"{self.url}/health", verify=self._tls, trust_env=False).is_success


@contextmanager
def etcd_on_loopback(folder):
    etcd = Etcd(folder / "etcd", f"/proc/{os.getpid()}/ns/net", "127.0.0.1", guarded=False, ports=free_ports(2))
    try:
        etcd.start()
        yield etcd
    finally:
        etcd.kill()


class EtcdCluster:
    """A member for each of `places`, which are a namespace, an address and two ports.

    Each of `members` has `kill`, `start`, `freeze` and `thaw`. `start` waits for a quorum, and `launch` does not.
    """

    def __init__(self, folder, places, *, guarded=True):
        folder.mkdir()
        self.members = [
            Etcd(folder / f"member{number}", namespace, address, guarded=False, ports=ports)
            for number, (namespace, address, ports) in enumerate(places)
        ]
        certificate = guarded and _make_certificate(folder, self.members[0].address)
        for member in self.members:
            member.be_one_of(self.members)
            if certificate:
                member.guard(*certificate)
        self.settings = self.members[0].settings | {"etcd": [member.url for member in self.members]}

    def start(self):
        is_new = self.members[0].is_new
        for member in self.members:
            member.launch()
        for member in self.members:
            member.wait_until_ready()
        if is_new:
            self.members[0].add_users()

    def kill(self):
        for member in self.members:
            member.kill()

    def keys(self):
        return self.leader().keys()

    def leader(self):
        """Waits until exactly one member says that it is."""

        def the_one():
            leaders = [member for member in self.members if member.is_leader()]
            return len(leaders) == 1 and leaders[0]

        return eventually(the_one, 30 * TIMEOUT_SCALE, "an election")


@contextmanager
def etcd_cluster_on_loopback(folder, *, guarded=False):
    """Of three members."""
    places = [(f"/proc/{os.getpid()}/ns/net", "127.0.0.1", free_ports(2)) for _ in range(3)]
    etcd = EtcdCluster(folder / "etcd", places, guarded=guarded)
    try:
        etcd.start()
        yield etcd
    finally:
        etcd.kill()


class _S3(_Server):
    def __init__(self, folder, namespace, address):
        super().__init__(folder, namespace, address)
        self.url = f"http://{address}:8333"
        self.settings = {"bucket": BUCKET, "endpoint": self.url, **ACCESS}

    def keys(self):
        script = "print(json.dumps([item['path'] for item in store.list().collect()]))"
        return set(json.loads(self._run(script, check=True).stdout))

    def _run(self, script, **options):
        start = "import json, sys, obstore.store; settings = json.loads(sys.argv[1]); "
        start += (
            "store = obstore.store.S3Store(prefix='agentenv', config=settings, client_options={'allow_http': True}); "
        )
        argv = ["nsenter", f"--net={self.namespace}", sys.executable, "-c", start + script, json.dumps(self.settings)]
        return subprocess.run(argv, env={}, capture_output=True, text=True, **options)


class SeaweedFs(_S3):
    def __init__(self, folder, namespace, address):
        super().__init__(folder, namespace, address)
        keys = {"accessKey": ACCESS["access_key_id"], "secretKey": ACCESS["secret_access_key"]}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

        def install(output, scratch):
            create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", f"--prefix={scratch}/env"]
            subprocess.run([*create, SEAWEEDFS], check=True)
            shutil.copy(scratch / "env/bin/weed", output)

        with cached(CACHE / "seaweedfs", SEAWEEDFS.partition("=")[2], install) as programs:
            server = [programs / "weed", "server", f"-dir={folder}", f"-ip={address}", "-s3", "-s3.config=s3.json"]
        # It has sockets of fixed names in /tmp, which two on one machine would share.
        self.argv = ["unshare", "--mount", "sh", "-ec", _WITH_OWN_TMP, folder, *server]
        # On the default port the master redirects its clients to itself, and may then spin on a closed channel.
        self.argv.append("-master.port.grpc=19400")
        self.argv += ["-master.volumeSizeLimitMB=1024", "-volume.max=32", "-master.electionTimeout=1s"]

    def _is_ready(self):
        httpx.get(self.url, trust_env=False)
        return not self._run(
            "store.put('ready', b'x' * 4096); store.get('ready').bytes(); store.delete('ready')"
        ).returncode


class Moto(_S3):
    """It keeps all in memory, so it cannot be restarted."""

    def __init__(self, folder, namespace, address):
        super().__init__(folder, namespace, address)
        with cached(CACHE / "moto", "5.2", lambda output, _: pip("install", f"--target={output}", MOTO)) as packages:
            self.environment = {"PYTHONPATH": str(packages), "PATH": "/usr/bin"}
        self.argv = [sys.executable, "-m", "moto.server", f"--host={address}", "--port=8333"]

    def _is_ready(self):
        return httpx.put(f"{self.url}/{BUCKET}", trust_env=False).is_success


def s3_server(folder, namespace, address, *, full):
    if shutil.which("micromamba"):
        return SeaweedFs(folder, namespace, address)
    assert not full, "the full tests need SeaweedFS, which micromamba installs"
    warnings.warn("there is no micromamba to install SeaweedFS, so moto's server plays S3", stacklevel=1)
    return Moto(folder, namespace, address)
