import gzip
import io
import os
import pwd
import random
import resource
import socket
import stat
from pathlib import Path

import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    InvalidArgumentException,
    NotEnoughSpaceException,
)

OCTETS = {"Content-Type": "application/octet-stream"}


@pytest.mark.parametrize("size", [0, 11, 256 * 1024, 3_000_001])
@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_content_survives_the_round_trip(sandbox, folder, size, options):
    data = random.Random(size).randbytes(size)
    info = sandbox.files.write(f"{folder}/data", data, **options)
    assert (info.name, info.path) == ("data", f"{folder}/data")
    assert (folder / "data").read_bytes() == data
    assert sandbox.files.read(info.path, format="bytes") == data


def test_one_form_carries_many_files_with_awkward_names(sandbox, folder):
    names = ["plain", "a b+c", 'quo"te', "back\\slash", "new\nline", "é; name=x", "100%", "$(id)"]
    written = sandbox.files.write_files([{"path": f"{folder}/{name}", "data": name} for name in names])
    assert [info.name for info in written] == names
    assert [sandbox.files.read(f"{folder}/{name}") for name in names] == names


def test_new_files_and_their_parents_belong_to_the_user(sandbox, folder, nobody):
    sandbox.files.write(f"{folder}/a/b/c", "x")
    sandbox.files.write(f"{folder}/a/roots", "x", user="root")
    found = [(folder / name).stat() for name in ("a", "a/b", "a/b/c", "a/roots")]
    theirs = (nobody.pw_uid, nobody.pw_gid)
    assert [(s.st_uid, s.st_gid) for s in found] == [theirs, theirs, theirs, (0, 0)]
    assert [stat.S_IMODE(s.st_mode) for s in found] == [0o755, 0o755, 0o644, 0o644]


def test_overwriting_truncates_and_keeps_the_mode(sandbox, folder):
    script = folder / "script"
    script.write_text("#!/bin/sh\necho a longer, older script\n")
    script.chmod(0o755)
    sandbox.files.write(str(script), "#!/bin/sh\necho new\n")
    assert sandbox.commands.run(str(script)).stdout == "new\n"


@pytest.mark.parametrize("prefix", ["", "~/"])
def test_relative_paths_start_at_the_users_home(sandbox, folder, prefix):
    home = pwd.getpwnam("root").pw_dir
    relative = os.path.relpath(folder / "file", home)
    assert sandbox.files.write(prefix + relative, "x", user="root").path == f"{home}/{relative}"
    assert sandbox.files.read(prefix + relative, user="root") == "x"


def test_a_file_that_misstates_its_size_is_read_whole(sandbox):
    assert sandbox.files.read("/proc/sys/kernel/ostype") == "Linux\n"


def test_a_long_file_that_states_no_size_is_read_whole(sandbox):
    value = "x" * 100_000
    command = sandbox.commands.run("echo up; read", background=True, stdin=True, envs=dict.fromkeys("ABCD", value))
    next(iter(command))
    path = f"/proc/{command.pid}/environ"
    assert sandbox.files.read(path, format="bytes") == Path(path).read_bytes()
    command.kill()


def test_large_transfers_leave_memory_flat(fresh_envd, folder):
    fresh_envd.init()
    files = fresh_envd.sdk().files
    size = 64 << 20
    before_kib = int(fresh_envd.status("VmHWM"))
    files.write(f"{folder}/form", io.BytesIO(bytes(size)), use_octet_stream=False)
    files.write(f"{folder}/packed", bytes(size), gzip=True)
    assert (folder / "form").stat().st_size == size
    assert sum(map(len, files.read(f"{folder}/packed", format="stream"))) == size
    assert int(fresh_envd.status("VmHWM")) - before_kib < 16 * 1024


def test_running_out_of_space_midway_is_reported(fresh_envd, folder):
    fresh_envd.init()
    resource.prlimit(fresh_envd.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    with pytest.raises(NotEnoughSpaceException):
        fresh_envd.sdk().files.write(f"{folder}/big", bytes(20 << 20))


def test_a_missing_file_or_user_is_named(sandbox, folder):
    with pytest.raises(FileNotFoundException, match="absent"):
        sandbox.files.read(f"{folder}/absent")
    with pytest.raises(AuthenticationException, match="stranger"):
        sandbox.files.write(f"{folder}/file", "x", user="stranger")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_regular_files_are_transferred(sandbox, folder, make):
    make(folder / "odd")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.read(f"{folder}/odd")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.write(f"{folder}/odd", "x")


def test_each_upload_replaces_the_metadata_and_no_other_attribute(sandbox, folder):
    path = f"{folder}/file"
    assert sandbox.files.write(path, "x", metadata={"Old": "1", "both": "1"}).metadata == {"old": "1", "both": "1"}
    os.setxattr(path, "user.other", b"kept")
    sandbox.files.write(path, "x", metadata={"both": "2"})
    assert sandbox.files.get_info(path).metadata == {"both": "2"}
    assert sorted(os.listxattr(path)) == ["user.e2b.both", "user.other"]


@pytest.mark.parametrize("metadata", [{"k" * 247: ""}, {"key": "v" * 4000}], ids=["key", "total"])
def test_too_much_metadata_is_refused_before_the_file_is_touched(sandbox, folder, metadata):
    with pytest.raises(InvalidArgumentException, match="metadata"):
        sandbox.files.write(f"{folder}/file", "x", metadata=metadata)
    assert not (folder / "file").exists()


@pytest.mark.parametrize("size", [0, 700_000])
def test_a_download_is_compressed_only_on_request(envd, sandbox, folder, size):
    data = random.Random(size).randbytes(size)
    (folder / "file").write_bytes(data)
    assert sandbox.files.read(f"{folder}/file", format="bytes", gzip=True) == data
    for accepted, encoding in [("gzip", "gzip"), ("gzip, deflate", None)]:
        reply = envd.http.get("/files", params={"path": f"{folder}/file"}, headers={"Accept-Encoding": accepted})
        assert (reply.headers.get("content-encoding"), reply.content) == (encoding, data)


@pytest.mark.parametrize(
    ("name", "request_options"),
    [
        ("nul\0", {"headers": OCTETS}),
        ("slash/", {"headers": OCTETS}),
        ("file", {"headers": OCTETS | {"Content-Encoding": "gzip"}, "content": gzip.compress(b"x")[:-1]}),
        ("file", {"headers": OCTETS | {"Content-Encoding": "gzip"}, "content": b"not gzip at all"}),
        ("file", {"headers": {"Content-Type": "multipart/form-data; boundary=b"}, "content": b"--b\r\n"}),
        ("file", {"files": [("other", b"x")]}),
        ("file", {"files": [("file", b"x"), ("file", b"y")]}),
    ],
)
def test_malformed_uploads_are_refused(envd, folder, name, request_options):
    reply = envd.http.post("/files", params={"path": f"{folder}/{name}"}, **request_options)
    assert (reply.status_code, reply.json()["code"]) == (400, 400)


@pytest.mark.parametrize("headers", [OCTETS | {"Content-Encoding": "br"}, {"Content-Type": "text/plain"}])
def test_an_upload_in_an_unknown_format_leaves_the_file_alone(envd, folder, headers):
    (folder / "file").write_text("old")
    reply = envd.http.post("/files", params={"path": f"{folder}/file"}, headers=headers, content=b"new")
    assert (reply.status_code, (folder / "file").read_text()) == (400, "old")


def test_an_abandoned_upload_releases_its_file_and_thread(envd, folder, eventually):
    def holds_file():
        return f"{folder}/file" in envd.descriptors()

    with envd.dial() as client:
        client.sendall(
            f"POST /files?path={folder}/file HTTP/1.1\r\nX-Access-Token: {envd.token}\r\n"
            "Content-Type: application/octet-stream\r\nContent-Length: 1000000\r\n\r\nhalf".encode()
        )
        eventually(holds_file)
    eventually(lambda: envd.status("Threads") == "1")
    assert not holds_file()


@pytest.mark.parametrize("ending", ["a close", "a greeting", "a truncation"])
def test_a_stalled_download_releases_its_file_and_thread(fresh_envd, folder, eventually, ending):
    fresh_envd.init()
    with (folder / "file").open("wb") as file:
        file.truncate(1 << 40)
    with fresh_envd.dial() as client:
        client.sendall(f"GET /files?path={folder}/file HTTP/1.1\r\nX-Access-Token: {fresh_envd.token}\r\n\r\n".encode())
        received = 0
        while received < 1 << 20:
            received += len(client.recv(1 << 20))
        if ending == "a close":
            client.shutdown(socket.SHUT_WR)
        elif ending == "a greeting":
            fresh_envd.init()
        else:
            os.truncate(folder / "file", 0)
        if ending != "a truncation":  # which envd notices only once the client reads on
            eventually(lambda: fresh_envd.status("Threads") == "1")
        with pytest.raises(ConnectionResetError):
            b"".join(iter(lambda: client.recv(1 << 20), b""))
    eventually(lambda: f"{folder}/file" not in fresh_envd.descriptors())
