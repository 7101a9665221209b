"""Images of any shape as sandboxes."""

import pytest
from e2b import CommandExitException, SandboxException

from tests.images import stock
from tests.images.oci import Image, layer
from tests.images.tars import directory, hard_link, member, symlink
from tests.scenarios.shell import run


def use_the_file_api(sandbox):
    sandbox.files.write("/new/folder/file", "text")
    assert sandbox.files.read("/new/folder/file") == "text"
    assert [(entry.name, entry.size) for entry in sandbox.files.list("/new/folder")] == [("file", 4)]


@pytest.mark.full
def test_an_image_like_those_of_swe_bench(host, registry):
    conda = "/opt/miniconda3/envs/testbed/bin"
    testbed = layer(
        symlink(f"{conda}/python", "/usr/bin/python3"),
        directory("testbed"),
        member("testbed/project.py", b"import os, sys; print(sys.executable, os.getcwd(), os.getuid())"),
    )
    path = f"{conda}:/opt/miniconda3/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    image = stock.debian().plus(testbed, Env=[f"PATH={path}", "TZ=Etc/UTC"], WorkingDir="/testbed")
    name = registry.publish("swebench/task:latest", image)
    progress = host.agentenv("template", "pull", name, "--name", "task")
    assert "Layer 2 of 2" in progress

    sandbox = host.create("task")
    assert run(sandbox, "python -B -m project; echo $PATH $TZ") == f"{conda}/python /testbed 0\n{path} Etc/UTC\n"
    assert int(run(sandbox, "df --output=avail -BM / | tail -1").strip("M \n")) >= 10 << 10
    overlay = """
        mkdir /upper /work /merged
        mount -t overlay overlay -o lowerdir=/testbed,upperdir=/upper,workdir=/work /merged
        touch /merged/new; echo /merged/* /testbed/*
    """
    assert run(sandbox, f"set -e; {overlay}") == "/merged/new /merged/project.py /testbed/project.py\n"
    bridge = """
        ip link add br0 up type bridge; ip address add 192.0.2.1/24 dev br0
        ip netns add inner; ip link add outer up master br0 type veth peer name eth0 netns inner
        ip -n inner address add 192.0.2.2/24 dev eth0; ip -n inner link set eth0 up
        ip netns exec inner curl -s -o /dev/null -w '%{http_code}' 192.0.2.1:49983/health
    """
    assert run(sandbox, f"set -e; {bridge}") == "204"
    use_the_file_api(sandbox)


def test_busybox_alone_with_a_user_that_has_no_account(host, registry):
    image = stock.busybox().plus(User="1234:56", WorkingDir="/bin", Env=["GREETING=a b=$c"])
    sandbox = host.create(registry.publish("busybox:1", image))
    assert run(sandbox, 'echo "$(id -u):$(id -g) $PWD $GREETING"') == "1234:56 /bin a b=$c\n"
    with pytest.raises(CommandExitException, match="Permission denied"):
        run(sandbox, "touch /file")
    sandbox.files.write("/tmp/file", "text")
    assert run(sandbox, "cat /tmp/file; stat -c ' %u' /tmp/file", user="root") == "text 1234\n"


@pytest.mark.full_in_lab
def test_one_static_program_and_no_shell(host, registry):
    sandbox = host.create(registry.publish("static:1", stock.static()))
    use_the_file_api(sandbox)
    assert host.agentenv("exec", sandbox.sandbox_id, "/echo", "alone") == "alone\n"
    with pytest.raises(SandboxException, match="the image has no shell"):
        run(sandbox, "true")


@pytest.mark.portable
def test_a_create_may_ask_for_another_size(host, registry):
    name = registry.publish("busybox:1", stock.busybox())
    reply = host.api("POST", "/sandboxes", {"templateID": name, "cpuCount": 2, "memoryMB": 320})
    output = host.agentenv("exec", reply.json()["sandboxID"], "sh", "-c", "nproc; grep MemTotal /proc/meminfo").split()
    assert output[0] == "2"
    assert 240 < int(output[2]) >> 10 <= 320


@pytest.mark.portable
def test_an_image_with_nothing_in_it(host, registry):
    use_the_file_api(host.create(registry.publish("empty:1", Image((layer(),)))))


@pytest.mark.portable
@pytest.mark.full
@pytest.mark.parametrize(
    "accounts", [b"", b"nonroot:x:65532:65532::/home/nonroot:/sbin/nologin\n"], ids=["none", "one"]
)
def test_a_numeric_user_needs_neither_an_account_nor_a_shell(host, registry, accounts):
    """As images that are built from scratch are, and distroless ones."""
    files = layer(member("etc/passwd", accounts)) if accounts else layer()
    sandbox = host.create(registry.publish("bare:1", stock.static().plus(files, User="65532")))
    use_the_file_api(sandbox)
    assert sandbox.files.get_info("/new/folder/file").owner == ("nonroot" if accounts else "65532")
    assert host.agentenv("exec", sandbox.sandbox_id, "/echo", "alone") == "alone\n"
    with pytest.raises(SandboxException, match="the image has no shell"):
        run(sandbox, "true")


@pytest.mark.portable
@pytest.mark.full
def test_whiteouts_of_every_kind_hide_and_a_link_reaches_a_lower_layer(host, registry):
    names = "file", "linked", "folder/inner", "opaque/old"
    lower = layer(member("top/kept", b"content"), *(member(f"top/{name}", b"gone") for name in names))
    upper = layer(
        member("top/.wh.file"),
        hard_link("top/.wh.linked", "top/.wh.file"),  # as tools that join equal files store a second whiteout
        member("top/.wh.folder"),
        hard_link("top/opaque/.wh..wh..opq", "top/.wh.file"),
        member("top/opaque/new"),
        hard_link("top/link", "top/kept"),
    )
    sandbox = host.create(registry.publish("whiteouts:1", stock.busybox().plus(lower).plus(upper)))
    assert run(sandbox, "cd /top; find . | sort").split() == [".", "./kept", "./link", "./opaque", "./opaque/new"]
    assert run(sandbox, "cat /top/link; stat -c ' %h' /top/kept") == "content 2\n"
