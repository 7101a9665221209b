"""Volumes through the unmodified SDK and the command."""

import hashlib
import io
import json
import os
import random

import pytest
from e2b import CommandExitException, Sandbox, SandboxException, Volume
from e2b.exceptions import VolumeException

from tests.hosts.cluster import powered_off
from tests.scenarios.shell import at_once, run
from tests.scenarios.vmm import vmm_pid

DATA = random.Random(0).randbytes(1_200_000)
READ_ONLY = {"agentenv.readOnlyVolumes": "data"}
FLUSHED = "echo {0} | dd of=/mnt/data/{0} conv=fsync status=none"


@pytest.fixture
def volume(host, monkeypatch):
    monkeypatch.setenv("E2B_VOLUME_API_URL", host.url)
    return Volume.create("data", **host.sdk_options())


def mount(host, name="data", **options):
    return host.create(volume_mounts={"/mnt/data": name}, **options)


def texts_of(volume):
    return {entry.name: volume.read_file(entry.path) for entry in volume.list("/")}


@pytest.mark.full_in_lab
def test_data_passes_between_the_content_routes_a_writer_its_fork_and_a_reader(host, volume):
    assert volume.list("/") == []
    volume.write_file("/in/seed", io.BytesIO(DATA), force=True)
    writer = mount(host)
    assert [(each["name"], each["path"]) for each in writer.get_info().volume_mounts] == [("data", "/mnt/data")]
    with pytest.raises(SandboxException, match=f"409.*{writer.sandbox_id}"):
        mount(host)

    volume.write_file("/live", "from outside")
    printed = run(writer, "cd /mnt/data; sha256sum <in/seed; cat live; echo early >out")
    assert printed == f"{hashlib.sha256(DATA).hexdigest()}  -\nfrom outside"
    assert volume.read_file("/out") == "early\n"

    (forked,) = host.api("POST", f"/sandboxes/{writer.sandbox_id}/fork", {}).json()
    child = host.connect(forked["sandbox"]["sandboxID"])
    for sandbox, text in ((child, "the child's"), (writer, "the parent's")):
        sandbox.files.write("/mnt/data/out", text)  # which flushes nothing
    (childs_mount,) = child.get_info().volume_mounts
    child.kill()
    writer.kill()
    (copy,) = [each for each in Volume.list(**host.sdk_options()) if each.name == childs_mount["name"]]
    assert Volume.connect(copy.volume_id, **host.sdk_options()).read_file("/out") == "the child's"

    reader = mount(host, metadata=READ_ONLY)
    with pytest.raises(CommandExitException, match="Read-only file system") as refused:
        run(reader, "cat /mnt/data/out; touch /mnt/data/new")
    assert refused.value.stdout == "the parent's"
    with pytest.raises(VolumeException, match=reader.sandbox_id):
        volume.remove("/out")
    with pytest.raises(VolumeException, match=reader.sandbox_id):
        Volume.destroy(volume.volume_id, **host.sdk_options())


@pytest.mark.full_in_lab
def test_flushed_data_survives_a_kill_of_the_agent_the_vmm_and_the_block_server(host, volume):
    run(first := mount(host), FLUSHED.format("agent"))
    host.restart_agent(crash=True)
    first.create_snapshot()
    run(first, FLUSHED.format("vmm"))
    host.sh('kill -KILL "$1"', vmm_pid(host, first))
    assert host.ending(first)["reason"] == ("stopped" if host.production else "vmm_failure")  # systemd names the signal

    run(second := mount(host), FLUSHED.format("server"))
    host.sh('kill -KILL "$1"', host.pid_of(host.block_server_unit))
    if host.has_ublk:  # and so the guest goes on
        second.kill()
    host.ending(second)
    assert texts_of(volume) == {name: f"{name}\n" for name in ("agent", "vmm", "server")}


@pytest.mark.full
@pytest.mark.portable
def test_flushed_data_survives_the_loss_of_all_that_a_reboot_loses(host, volume):
    run(writer := mount(host), FLUSHED.format("before"))
    writer.create_snapshot()
    run(writer, FLUSHED.format("after"))
    with powered_off(host):
        host.sh('rm "$1"/blockd/maps/* "$1"/blockd/exports/*', host.runtime)
    assert host.ending(writer)["reason"] == "node_lost"
    host.wait_for_collection()
    assert run(mount(host, metadata=READ_ONLY), "cat /mnt/data/{before,after}") == "before\nafter\n"


@pytest.mark.full
@pytest.mark.portable
def test_an_agent_that_cannot_seal_a_dead_writers_volume_starts_and_keeps_the_data(host, volume):
    run(writer := mount(host), FLUSHED.format("kept"))
    ((upper_id,),) = host.sql("SELECT value FROM sandboxes, json_each(record, '$.uppers')")
    upper = host.home / "layers" / f"{upper_id}.lsmt"
    try:
        with powered_off(host):
            host.sh('rm "$1"/blockd/maps/* "$1"/blockd/exports/*; chattr +i "$2"', host.runtime, upper)
        assert f"cannot end sandbox {writer.sandbox_id} yet" in host.log()
        refusal = host.api(
            "POST", "/sandboxes", {"templateID": "base", "volumeMounts": [{"name": "data", "path": "/d"}]}
        )
        assert (refusal.status_code, "cannot yet save" in refusal.text) == (503, True), refusal.text
    finally:
        host.run("chattr", "-i", upper)
    host.agentenv("gc")
    assert "reason=node_lost" in host.api("GET", f"/sandboxes/{writer.sandbox_id}").text
    assert volume.read_file("/kept") == "kept\n"


@pytest.mark.full
def test_a_paused_writer_keeps_its_volume_which_can_be_read_and_copied(host, volume):
    (writer := mount(host)).files.write("/mnt/data/note", "first")
    writer.pause()
    assert volume.read_file("/note") == "first"
    with pytest.raises(VolumeException, match=f"{writer.sandbox_id} is paused"):
        volume.write_file("/other", "")
    writer.connect().files.write("/mnt/data/note", "second")
    copy = host.volume("copy", fromVolume="data")
    writer.files.write("/mnt/data/note", "third")
    writer.set_timeout(1)
    assert host.ending(writer)["reason"] == "expired"
    assert (texts_of(copy), texts_of(volume)) == ({"note": "second"}, {"note": "third"})


@pytest.mark.full
@pytest.mark.portable
def test_large_files_stream_and_small_writes_are_merged(host, volume, tmp_path):
    def peak_bytes():
        return int(host.sh('awk "/VmHWM/ {print \\$2}" /proc/$1/status', host.agent_pid())) << 10

    with (tmp_path / "large").open("w+b") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(256))
        file.seek(0)
        before, digest = peak_bytes(), hashlib.sha256()
        volume.write_file("/large", file)
        for chunk in volume.read_file("/large", format="stream"):
            digest.update(chunk)
        file.seek(0)
        assert digest.digest() == hashlib.file_digest(file, "sha256").digest()
    assert peak_bytes() - before < 64 << 20
    next(stream := volume.read_file("/large", format="stream"))
    stream.close()  # the census finds any process or disk that this leaves

    at_once(lambda number: volume.write_file(f"/small/{number}", str(number), force=True), range(40))
    assert sorted(int(entry.name) for entry in volume.list("/small")) == list(range(40))
    query = "SELECT max(depth) FROM snapshots JOIN kept_snapshots ON id = snapshot_id"
    host.wait(lambda: host.sql(query)[0][0] <= 16)
    assert volume.read_file("/small/7") == "7"


@pytest.mark.portable
def test_the_content_routes_take_only_the_volumes_token_and_name_their_errors(host, volume):
    def code(method, route, token=volume.token, **options):
        headers = {"Authorization": f"Bearer {token}"}
        reply = host.api(method, f"/volumecontent/{volume.volume_id}/{route}", headers=headers, **options)
        return reply.status_code, reply.json()["code"]

    def breaking_off():
        yield DATA
        raise InterruptedError

    assert code("GET", "dir?path=/", host.volume("other", sizeMB=16).token) == (401, "unauthorized")
    assert host.api("GET", f"/volumecontent/{volume.volume_id}/dir?path=/").status_code == 401
    assert code("GET", "file?path=/none") == (404, "not_found")
    assert code("POST", "dir?path=/") == (409, "conflict")
    for method, route in (("DELETE", "path?path=/a/.."), ("GET", "dir?path=/&depth=11"), ("PUT", "file?path=a%00")):
        assert code(method, route) == (400, "bad_request")
    with pytest.raises(Exception):  # noqa: B017, PT011
        code("PUT", "file?path=/part", content=breaking_off())
    volume.make_dir("/whole")
    assert [entry.name for entry in volume.list("/")] == ["whole"]
    with pytest.raises(VolumeException, match=r"400.*already"):
        Volume.create("data", **host.sdk_options())


@pytest.mark.full
@pytest.mark.portable
def test_the_command_makes_fills_mounts_and_deletes_volumes(host):
    assert f"E2B_VOLUME_API_URL={host.url}" in host.agentenv("env")
    host.agentenv("volume", "create", "system", "--image", "base")
    assert "/etc/passwd" in host.agentenv("volume", "files", "system", "/etc")
    assert host.cli("volume", "put", "system", "/new/note", stdin="hello").returncode == 0
    host.agentenv("volume", "create", "copy", "--from", "system")
    assert host.agentenv("volume", "cat", "copy", "/new/note") == "hello"

    sandbox_id = host.cli("create", "--volume", "copy:/mnt/a:ro", "--volume", "system:/mnt/b").stdout.strip()
    assert run(Sandbox.connect(sandbox_id, **host.sdk_options()), "cat /mnt/?/new/note") == "hellohello"
    assert json.loads(host.agentenv("volume", "inspect", "copy", "--json"))["readers"] == [sandbox_id]
    assert sandbox_id in host.agentenv("volume", "ls")
    assert sandbox_id in host.refusal("volume", "rm", "system")
    host.agentenv("kill", sandbox_id)
    host.agentenv("volume", "rm", "system", "copy")
    assert "no volume named" in host.refusal("volume", "inspect", "copy")
