"""A host whose gateway has named services, and test servers for those and for a site with a certificate."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.images.certificates import Authority

PORT = 18500
SERVICE, SITE = f"inference.internal:{PORT}", "first.test"
OPERATORS_KEY = "Bearer the-operators-key"
_SCRIPT = Path(__file__).with_name("gateway_servers.py").read_text()


@contextmanager
def restarted_with(host, **tables):
    """On either stack."""
    try:
        host.reload(**tables)
        host.restart_agent()
        yield
    finally:
        host.reload()
        host.restart_agent()


class Servers:
    def __init__(self, host, folder):
        self._host, self._folder = host, folder
        with tempfile.TemporaryDirectory() as local:
            authority = Authority(Path(local, "authority"))
            self.authority = authority.certificate.read_text()
            own = "".join(path.read_text() for path in authority.issue(SITE))
        host.sh('cd "$1"; printf %s "$2" >authority.pem; printf %s "$3" >site.pem; : >log', folder, self.authority, own)
        url = f"http://127.0.0.1:{PORT}"
        services = {"inference": {"url": url, "headers": {"Authorization": OPERATORS_KEY}}, "judge": url}
        self.settings = {"services": services, "authority": f"{folder}/authority.pem"}

    def seen(self, kind):
        lines = self._host.run("cat", f"{self._folder}/log").splitlines()
        return [line.removeprefix(f"{kind} ") for line in lines if line.startswith(kind)]

    def open_gate(self, name):
        self._host.run("touch", f"{self._folder}/{name}")

    def on_loopback(self):
        return self._running([], "127.0.0.1", PORT)

    def in_the_world(self, internet):
        enter = ["nsenter", f"--net={internet.world}"]
        self._host.run(*enter, "ip", "link", "set", "lo", "up")
        return self._running(enter, "", PORT, f"{self._folder}/site.pem")

    @contextmanager
    def _running(self, prefix, *arguments):
        pid = int(self._host.run(*prefix, "python3", "-IS", "-c", _SCRIPT, self._folder, *arguments))
        try:
            yield
        finally:
            self._host.sh('kill -9 "$1"', pid)


@contextmanager
def servers_of(host):
    """The host has yet to be given their `settings`."""
    with ExitStack() as undo:
        undo.callback(host.run, "rm", "-r", folder := host.run("mktemp", "-d").strip())
        undo.enter_context((servers := Servers(host, folder)).on_loopback())
        yield servers
