"""The agent's port beside nginx with as many workers, both as reverse proxies to one fast test host.

The sandbox is real and its ports are private, so each request is routed, checked and counted. Only its port 8000 is
led to the test host, another nginx, since an emulated guest would be the slowest part by far.
"""

import os
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import httpx

from agentenv_host.plugin.network import GATEWAY_ADDRESS, GUEST_ADDRESS
from agentenv_plugins.proxy.settings import ProxySettings
from benchmarks.rows import Row, timed
from tests.hosts.local import inside, network_namespace

BULK_TARGET, SMALL_TARGET = 0.95, 0.6
PORT = 8000
ROUNDS = 15
BULK_MIB = 1024
SMALL_BYTES, SMALL_CONNECTIONS, SMALL_S = 100, 32, 1

NGINX = """
daemon off; user root; worker_processes {workers}; pid nginx.pid; error_log stderr;
events {{}}
http {{ access_log off; keepalive_requests 1000000000; {settings} }}
"""
TEST_HOST = f"""
server {{
    listen {GUEST_ADDRESS}:{PORT};
    location /small {{ return 200 {"x" * SMALL_BYTES}; }}
    location /bulk {{ root .; sendfile on; }}
}}
"""
# With its default buffer, of one page, nginx would be several times slower in bulk.
REVERSE_PROXY = f"""
upstream guest {{ server {GUEST_ADDRESS}:{PORT}; keepalive {SMALL_CONNECTIONS}; keepalive_requests 1000000000; }}
proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
proxy_buffer_size 256k; proxy_buffers 4 256k;
"""
# The sandbox's firewall takes packets from its tap alone.
DETOUR = f"""
nft flush ruleset
ip link add detour type veth peer name eth0 netns "$1"
ip link set detour up
ip route add {GUEST_ADDRESS} dev detour src {GATEWAY_ADDRESS} table {PORT}
ip rule add ipproto tcp dport {PORT} table {PORT}
sysctl -q net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.detour.rp_filter=0
nsenter --net="$1" sh -ec 'ip address add {GUEST_ADDRESS}/30 dev eth0; ip link set eth0 up'
"""


def set_session_niceness(pid, niceness):
    """Where the scheduler groups by session, it heeds only that."""
    if (session := Path(f"/proc/{pid}/autogroup")).exists():
        session.write_text(str(niceness))


@contextmanager
def nginx(folder, namespace, settings, listener, workers=1, niceness=0):
    """nginx takes over the sockets that its variable names, so it can listen outside its own namespace.

    It has a session of its own, as our workers do, since the scheduler may share the processors by session.
    """
    folder.mkdir()
    (folder / "nginx.conf").write_text(NGINX.format(settings=settings, workers=workers))
    argv = [
        "nice",
        f"-n{niceness}",
        "nsenter",
        f"--net={namespace}",
        "nginx",
        "-e",
        "stderr",
        "-p",
        folder,
        "-c",
        "nginx.conf",
    ]
    listener.setblocking(False)
    environment = os.environ | {"NGINX": f"{listener.fileno()};"}
    with (
        listener,
        subprocess.Popen(argv, env=environment, pass_fds=[listener.fileno()], start_new_session=True) as process,
    ):
        try:
            set_session_niceness(process.pid, niceness)
            yield
        finally:
            process.terminate()


@contextmanager
def fast_guest(host, niceness=0):
    """Yields the network namespace of a sandbox whose port leads to the test host, and the headers for that port."""
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        sandbox = undo.enter_context(host.create(network={"allow_public_traffic": False}))
        near = f"/proc/{host.pid_of(f'agentenv-vm-{sandbox.sandbox_id}')}/ns/net"
        far = undo.enter_context(network_namespace(folder / "netns"))
        host.run("nsenter", f"--net={near}", "sh", "-ec", DETOUR, "sh", far)

        listener = inside(far, lambda: socket.create_server((GUEST_ADDRESS, PORT)))
        undo.enter_context(nginx(folder / "test_host", far, TEST_HOST, listener, niceness=niceness))
        with (folder / "test_host/bulk").open("wb") as file:
            file.truncate(BULK_MIB << 20)
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(PORT)}
        yield near, headers | {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}


@contextmanager
def both_proxies(host):
    """Yields the agent's URL, nginx's, and the headers that lead to the test host."""
    with fast_guest(host) as (namespace, headers), tempfile.TemporaryDirectory() as folder:
        listener = socket.create_server(("127.0.0.1", 0))
        address = "{}:{}".format(*listener.getsockname())
        server = f"server {{ listen {address}; location / {{ proxy_pass http://guest; }} }}"
        with nginx(Path(folder, "baseline"), namespace, REVERSE_PROXY + server, listener, ProxySettings().workers):
            yield host.url, f"http://{address}", headers


def as_lines(headers):
    return [f"{name}: {value}" for name, value in headers.items()]


def download(url, headers, flags=0):
    """Yields the size of each read. On a bare socket, since an HTTP client in Python would be slower than any proxy."""
    address, buffer = httpx.URL(url), bytearray(1 << 20)
    with socket.create_connection((address.host, address.port), timeout=60) as client:
        client.sendall("\r\n".join(["GET /bulk HTTP/1.1", "Host: bench", *as_lines(headers), "", ""]).encode())
        head, _, start = client.recv(4096).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        left = (BULK_MIB << 20) - len(start)
        while left:
            count = client.recv_into(buffer, 0, flags)
            assert count, "the stream broke off"
            left -= count
            yield count


def bulk_mib_per_s(url, headers):
    return BULK_MIB / timed(lambda: sum(download(url, headers)))[0] * 1000


def small_requests_per_s(url, headers):
    options = [f"--connections={SMALL_CONNECTIONS}", f"--duration={SMALL_S}", "--threads=1"]
    options += [f"--header={line}" for line in as_lines(headers)]
    report = subprocess.run(["wrk", *options, f"{url}/small"], check=True, capture_output=True, text=True).stdout
    assert not re.search("Non-2xx|Socket errors", report), report
    return float(re.search(r"Requests/sec:\s*(\S+)", report)[1])


def measure(host):
    with both_proxies(host) as (ours, baseline, headers):

        def medians(rate):
            rounds = [(rate(ours, headers), rate(baseline, headers)) for _ in range(1 + ROUNDS)]
            return map(median, zip(*rounds[1:], strict=True))  # the first fills the page cache and the pools

        bulk, small = medians(bulk_mib_per_s), medians(small_requests_per_s)
    return [
        Row("proxy: bulk stream", *bulk, BULK_TARGET, "MiB/s", higher_is_better=True),
        Row("proxy: small requests", *small, SMALL_TARGET, "requests/s", higher_is_better=True),
    ]
