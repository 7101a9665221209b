"""Streams that last for minutes or carry a gibibyte."""

import base64
import json
import re
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.hosts.keeper import guest_request
from tests.hosts.proxy_workers import start_all_workers

pytestmark = [pytest.mark.portable, pytest.mark.full]


def test_an_event_a_second_for_six_minutes_is_never_held_back_or_cut_off(host, sandbox, keeper):
    """Six, because HTTP libraries tend to end a request after five."""
    deadline_s = 0.2 * host.scale
    command = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    keeper.ask("memory")  # the first request runs code that the emulator has yet to translate
    with (
        ThreadPoolExecutor(1) as reader,
        httpx.Client(**guest_request(host, sandbox.sandbox_id)) as client,
        sandbox,  # its end frees a reader that is still waiting
    ):
        reply = reader.submit(client.send, client.build_request("GET", f"{host.url}/stream"), stream=True)
        events, printed, started_at = reply.result(deadline_s).iter_raw(), iter(command), time.monotonic()
        for second in range(1, 361):
            time.sleep(max(started_at + second - time.monotonic(), 0))
            keeper.ask(f"announce/{second}")
            assert reader.submit(next, events).result(deadline_s) == f"data: {second}\n\n".encode()
            command.send_stdin(f"{second}\n")
            assert reader.submit(next, printed).result(deadline_s)[0] == f"{second}\n"


@contextmanager
def _events(sandbox, method, message):
    """The SDK would keep all that a command prints."""

    def parse(reply):
        buffer = bytearray()
        for data in reply.iter_raw():
            buffer += data
            while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5])):
                frame = json.loads(buffer[5:end])
                del buffer[:end]
                yield frame.get("event", frame)

    payload = json.dumps(message).encode()
    with httpx.stream(
        "POST",
        f"{sandbox.envd_api_url}/process.Process/{method}",
        content=struct.pack(">BI", 0, len(payload)) + payload,
        headers=sandbox.connection_config.sandbox_headers | {"Content-Type": "application/connect+json"},
        timeout=sandbox.connection_config.request_timeout,
        trust_env=False,
    ) as reply:
        yield parse(reply)


def test_a_reader_that_stalls_and_then_leaves_costs_the_other_nothing(host, sandbox, record_property):
    size_mib, line = 1024, "0123456789abcdefghijklmnopqrstu\n"
    on_the_host = [Path(f"/proc/{pid}/status") for pid in (host.agent_pid(), *start_all_workers(host, sandbox))]

    def peaks_mib():
        statuses = *(status.read_text() for status in on_the_host), sandbox.files.read("/proc/1/status")
        return [int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10 for status in statuses]

    for status in on_the_host:
        status.with_name("clear_refs").write_text("5")  # forget the peak so far
    before, received, checksum = peaks_mib(), 0, 0
    script = f"read go; yes {line.strip()} | head -c {size_mib}M; exit 7"
    stalled = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    with _events(sandbox, "Connect", {"process": {"pid": stalled.pid}}) as events:
        assert "start" in next(events)
        stalled.send_stdin("go\n")
        for event in events:
            if "end" in event:
                break
            data = base64.b64decode(event.get("data", {}).get("stdout", ""))
            if received < size_mib << 19 <= received + len(data):
                stalled.disconnect()
            received, checksum = received + len(data), zlib.crc32(data, checksum)

    expected, mebibyte = 0, line.encode() * ((1 << 20) // len(line))
    for _ in range(size_mib):
        expected = zlib.crc32(mebibyte, expected)
    assert (received, checksum, event["end"]["exitCode"]) == (size_mib << 20, expected, 7)
    growth = [after - earlier for after, earlier in zip(peaks_mib(), before, strict=True)]
    record_property("MiB added to the peaks of the agent, its workers and envd", growth)
    assert max(growth) < 24
