"""Debian's docker-registry on loopback, which wants a password."""

import base64
import json
import socket
import subprocess
from contextlib import contextmanager

import httpx

from tests.hosts.host import DOCKER_CONFIG, TIMEOUT_SCALE, eventually, free_ports
from tests.images.oci import OCI, digest_of, index_of
from tests.images.registry_proxy import RegistryProxy

USER, PASSWORD = "tester", "open sesame:é"
_BCRYPT = "$2b$04$db8MTjFXaYNrkFA4h9K97OWJaHis31oUPinNTiDYDDmb1ydivUJ9K"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def docker_config(address):
    return json.dumps({"auths": {address: {"auth": BASIC}}})


class Registry:
    """Tests fill it directly. Hosts reach it through a proxy."""

    def __init__(self, port):
        self.port = port
        self.authorization = lambda repository: f"Basic {BASIC}"

    def _request(self, method, repository, path, headers=(), **options):
        url = httpx.URL(f"http://127.0.0.1:{self.port}/v2/{repository}/").join(path)
        headers = {"Authorization": self.authorization(repository), **dict(headers)}
        return httpx.request(method, url, headers=headers, timeout=120 * TIMEOUT_SCALE, trust_env=False, **options)

    def publish(self, name, *images):
        """Under NAME:TAG. Several make an index."""
        repository, tag = name.split(":")
        for image in images:
            for blob in image.blobs:
                self._upload(repository, blob)
            self._name(repository, digest_of(image.manifest) if images[1:] else tag, image.media_type, image.manifest)
        if images[1:]:
            self._name(repository, tag, f"{OCI}.index.v1+json", index_of(*images))

    def _upload(self, repository, blob):
        if self._request("HEAD", repository, f"blobs/{digest_of(blob)}").status_code == 404:
            location = self._request("POST", repository, "blobs/uploads/").raise_for_status().headers["Location"]
            self._request("PUT", repository, f"{location}&digest={digest_of(blob)}", content=blob).raise_for_status()

    def _name(self, repository, version, media_type, document):
        kind = {"Content-Type": media_type}
        self._request("PUT", repository, f"manifests/{version}", kind, content=document).raise_for_status()

    def manifest(self, name):
        repository, tag = name.split(":")
        accept = {"Accept": f"{OCI}.manifest.v1+json"}
        return self._request("GET", repository, f"manifests/{tag}", accept).raise_for_status().json()

    def blob(self, repository, digest):
        return self._request("GET", repository, f"blobs/{digest}").raise_for_status().content

    def trace(self, repository, digest):
        """The numbers of the chunks in a layer's trace."""
        tag, accept = f"agentenv-trace-{digest.partition(':')[2]}", {"Accept": f"{OCI}.manifest.v1+json"}
        if (reply := self._request("GET", repository, f"manifests/{tag}", accept)).status_code == 404:
            return []
        text = reply.raise_for_status().json()["annotations"]["agentenv.trace"]
        return [int(number) for number in text.removeprefix("1:").split(",")]

    def on_loopback(self):
        """A proxy for a client in this process."""
        listener = socket.create_server(("127.0.0.1", 0))
        return RegistryProxy(self, "{}:{}".format(*listener.getsockname()), [listener])

    @contextmanager
    def serving(self, host):
        """Yields a proxy at `host.registry`, and logs the host in."""
        host.sh('printf %s "$1" >"$2"', docker_config(host.registry), host.home / DOCKER_CONFIG)
        with RegistryProxy(self, host.registry, host.listen_as_registry()) as proxy:
            yield proxy


@contextmanager
def running_registry(folder, auth=None):
    """`auth` is that table of its configuration."""
    (port,) = free_ports(1)
    (folder / "htpasswd").write_text(f"{USER}:{_BCRYPT}\n")
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "http": {"addr": f"127.0.0.1:{port}", "secret": "tests"},
        "auth": auth or {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}},
    }
    (folder / "config.yml").write_text(json.dumps(config))

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            return httpx.get(f"http://127.0.0.1:{port}/v2/", trust_env=False).status_code == 401
        except httpx.TransportError:
            return False

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        eventually(answers, 20 * TIMEOUT_SCALE)
        yield Registry(port)
    finally:
        process.kill()
        process.wait()
