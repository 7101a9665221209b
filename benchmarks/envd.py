"""envd's greeting beside the release's, and its commands and transfers beside E2B's own envd in the same guest."""

import base64
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import click
import httpx

from agentenv_host.plugin import envd
from agentenv_host.plugin.server_timing import milliseconds_in
from benchmarks.bare import settle
from benchmarks.rows import Row, timed
from tests.hosts.release import released_host
from tests.scenarios.shell import run

E2B_ENVD = "AGENTENV_BENCH_E2B_ENVD"
"""The path of a static build of E2B's envd."""
E2B_PORT = envd.PORT + 1
MIB = 1 << 20
FOLDER = "/home/user/bench"
SMALL_BYTES = 1024


def _greeting_ms(host):
    """From the moment that the restored VM runs to envd's reply."""
    settle(host)
    reply = host.api("POST", "/sandboxes", {"templateID": "base"}).raise_for_status()
    host.api("DELETE", f"/sandboxes/{reply.json()['sandboxID']}").raise_for_status()
    return milliseconds_in(reply.headers["Server-Timing"])["greeting"]


def _greeting(host):
    """The lab can run only one of the two agents at a time. The first create of each fills the page cache."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        if host.emulated_twice:
            ours = [_greeting_ms(host) for _ in range(11)]
            with released_host(host, Path(folder)) as release:
                theirs = [_greeting_ms(release.host) for _ in ours]
        else:
            with released_host(host, Path(folder)) as release:
                ours, theirs = zip(*((_greeting_ms(host), _greeting_ms(release.host)) for _ in range(21)), strict=True)
    return Row("envd: greeting, against the release's", median(ours[1:]), median(theirs[1:]), 0.5)


class _Client:
    """Sends the SDKs' requests through the proxy, without the SDKs' own time for decoding replies."""

    def __init__(self, http):
        self._http = http

    def command(self, script, output_bytes=0):
        request = envd.frame({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script]}, "stdin": False})
        headers = {"Content-Type": envd.STREAM_CONTENT_TYPE, "Keepalive-Ping-Interval": "50"}
        headers["Authorization"] = f"Basic {base64.b64encode(b'user:').decode()}"
        reply = self._http.post("/process.Process/Start", content=request, headers=headers).raise_for_status()

        def check():
            pieces = (reply.content[at : at + MIB] for at in range(0, len(reply.content), MIB))
            splitter = envd.FrameSplitter()
            events = [envd.decode(frame)[1].get("event", {}) for piece in pieces for frame in splitter.feed(piece)]
            assert events[-2]["end"]["status"] == "exit status 0", events[-2:]
            assert sum(len(base64.b64decode(e["data"]["stdout"])) for e in events if "data" in e) == output_bytes

        return check

    def upload(self, files):
        """As one form."""
        form = [("file", (f"{FOLDER}/{name}", content)) for name, content in files.items()]
        assert len(self._http.post("/files?username=user", files=form).raise_for_status().json()) == len(files)

    def upload_each(self, files):
        for name, content in files.items():
            self.upload({name: content})

    def upload_stream(self, name, content):
        query, headers = {"username": "user", "path": f"{FOLDER}/{name}"}, {"Content-Type": "application/octet-stream"}
        pieces = (content[at : at + MIB] for at in range(0, len(content), MIB))
        self._http.post("/files", params=query, content=pieces, headers=headers).raise_for_status()

    def download(self, name, content):
        reply = self._http.get("/files", params={"username": "user", "path": f"{FOLDER}/{name}"}).raise_for_status()

        def check():
            assert reply.content == content

        return check


@contextmanager
def _client(host, sandbox, port):
    headers = {**sandbox.connection_config.sandbox_headers, "E2b-Sandbox-Port": str(port)}
    headers["Accept-Encoding"] = "identity"
    with httpx.Client(base_url=host.url, headers=headers, timeout=300 * host.scale, trust_env=False) as http:
        yield _Client(http)


def _start_e2b_envd(host, sandbox, binary):
    """Returns its process id. With `-isnotfc` it looks for no metadata service."""
    sandbox.files.write("/opt/e2b-envd", binary.read_bytes(), user="root")
    script = f"chmod +x /opt/e2b-envd; /opt/e2b-envd -isnotfc -port {E2B_PORT} &>/dev/null & echo $!"
    pid = int(run(sandbox, script, user="root"))
    host.wait(lambda: run(sandbox, f"(: </dev/tcp/127.0.0.1/{E2B_PORT}) && echo open; true"), 60, "E2B's envd listens")
    return pid


def _beside_e2b(host, binary):
    """What takes an emulated guest ten seconds or more is timed once."""
    output_mib, file_mib, count = (4, 8, 100) if host.emulated_twice else (100, 256, 1000)
    large, small = os.urandom(file_mib * MIB), {f"small{number}": os.urandom(SMALL_BYTES) for number in range(count)}
    sandbox = host.create()
    pid = _start_e2b_envd(host, sandbox, binary)

    def compare(name, work, rounds, prepare=f"rm -rf {FOLDER}", leaves_bytes=None):
        """`work` may return a check, which is not timed. E2B's envd polls the guest's ports, so it rests meanwhile."""
        times = {ours: [], theirs: []}
        for _ in range(rounds):
            for client, signal in ((ours, "STOP"), (theirs, "CONT")):
                run(sandbox, f"kill -{signal} {pid}; {prepare}; sync", user="root")
                elapsed, check = timed(lambda: work(client))  # noqa: B023
                times[client].append(elapsed)
                if check:
                    check()
                if leaves_bytes:
                    assert sum(map(int, run(sandbox, f"find {FOLDER} -type f -printf '%s '").split())) == leaves_bytes
        return Row(f"envd: {name}, against E2B's", median(times[ours]), median(times[theirs]), 1.0)

    with _client(host, sandbox, envd.PORT) as ours, _client(host, sandbox, E2B_PORT) as theirs:
        yield compare("true", lambda client: client.command("true"), 21)
        script = f"head -c {output_mib}M /dev/zero"
        yield compare(f"{output_mib} MiB of output", lambda client: client.command(script, output_mib * MIB), 1)
        for name, work, rounds, size in (
            (f"{count} small files in one request", lambda each: each.upload(small), 3, count * SMALL_BYTES),
            (f"{count} small files, a request each", lambda each: each.upload_each(small), 1, count * SMALL_BYTES),
            (f"upload of {file_mib} MiB as a form", lambda each: each.upload({"large": large}), 1, len(large)),
            (f"upload of {file_mib} MiB as a stream", lambda each: each.upload_stream("large", large), 3, len(large)),
        ):
            yield compare(name, work, rounds, leaves_bytes=size)
        yield compare(f"download of {file_mib} MiB", lambda client: client.download("large", large), 5, prepare="true")
    sandbox.kill()


def measure(host):
    yield _greeting(host)
    if binary := os.environ.get(E2B_ENVD):
        yield from _beside_e2b(host, Path(binary))
    else:
        click.echo(f"{E2B_ENVD} is not set, so the rows against E2B's envd are left out.")
