"""A host that runs the released agent, and can be upgraded to today's under its sandboxes."""

import os
import shutil
import socket
import subprocess
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.hosts import internet, lab_image
from tests.hosts.binaries import firecracker_for_tests, pip
from tests.hosts.host import AGENTENV, API_KEY, CACHE, DOCKER_CONFIG, REPOSITORY
from tests.hosts.lab import Lab
from tests.hosts.local import LocalHost, network_namespace
from tests.released import COMMIT
from tests.released.internals import build_once

TODAYS_GUEST_CACHE = CACHE / "guest"

# Only the release runs this, so it keeps the release's module names.
_BUILD_GUEST = """
import pathlib, sys
from agentenv_host.setup import base_image, guest_files
guest_files.build_guest_files(pathlib.Path(sys.argv[1]), print)
base_image.build_base_image(pathlib.Path(sys.argv[1]), print)
"""


def _config(host, cache, firecracker, listen="127.0.0.1:7480"):
    """In the release's words. An upgrade leaves the operator's settings as they are."""
    supervisor, vmm, storage = ("systemd", "firecracker", "ublk") if host.production else ("process", "qemu", "fuse")
    return f"""
        [agent]
        home = "{host.home}"
        cache = "{cache}"
        listen = "{listen}"
        api_key = "{API_KEY}"
        timeout_scale = {host.scale}
        [providers]
        supervisor = "{supervisor}"
        vmm = "{vmm}"
        storage = "{storage}"
        [sandboxes]
        memory_mib = {host.memory_mib}
        [pool]
        slots = 1
        vmms = 1
        loaded = 1
        [netns]
        dns_servers = ["{internet.RESOLVER}"]
        [oci]
        docker_config = "{host.home / DOCKER_CONFIG}"
        plain_http = ["{host.registry}"]
        [firecracker]
        {f'binary = "{firecracker}"' if firecracker else ""}
    """


def install_release(wheel, prefix):
    """Makes a virtual environment that borrows the dependencies of ours. Returns its folder of commands."""
    venv.create(prefix, symlinks=True)
    pip(f"--python={prefix}/bin/python", "install", "--no-deps", "--no-index", "--no-compile", wheel)
    # A folder named like this has its own .pth files ignored, so our editable install does not come with it.
    next(prefix.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return prefix / "bin"


def build_release():
    """Returns its wheel and its guest cache. It has its own, since a guest cache keeps only the newest build."""

    def build(output, scratch):
        (source := scratch / "source").mkdir()
        archive = subprocess.run(["git", "archive", COMMIT], cwd=REPOSITORY, stdout=subprocess.PIPE)
        assert archive.returncode == 0, f"this clone lacks the commit {COMMIT}; run git fetch --unshallow"
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        pip("wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={output}", source)
        python = install_release(next(output.glob("*.whl")), scratch / "venv") / "python"
        # What has not changed since the release need not be built again.
        subprocess.run(["cp", "-a", TODAYS_GUEST_CACHE.resolve(), output / "guest"], check=True)
        subprocess.run([python, "-P", "-c", _BUILD_GUEST, output / "guest"], check=True)

    with build_once(CACHE / "release", COMMIT, build) as folder:
        return next(folder.glob("*.whl")), folder / "guest"


class Upgrade:
    """The steps of docs/operating.md. `setup` comes last here, so that a test can look before and after it."""

    def __init__(self, host, replace_package):
        self.host = host
        self._replace_package = replace_package

    def replace_agent(self):
        self.host.stop_agent()
        self._replace_package()
        self.host.start_agent()

    def set_up(self):
        """On the host, since setup adopts the sandboxes and so must be in their network namespace."""
        self.host.stop_agent()
        self.host.run("agentenv", "setup")
        self.host.start_agent()


def released_host(session_host, folder):
    """Yields an `Upgrade`. The lab is lent and then put back; any other host gets a second home beside it."""
    if isinstance(session_host, Lab):
        return _in_lab(session_host, folder)
    return _beside(folder, production=session_host.production)


@contextmanager
def _beside(folder, *, production):
    wheel, guest_cache = build_release()
    with ExitStack() as undo:
        host = LocalHost(folder, undo.enter_context(socket.create_server(("127.0.0.1", 0))), production=production)
        undo.enter_context(network_namespace(host.namespace))
        undo.callback(shutil.rmtree, host.home, ignore_errors=True)
        usual_path = host.environment["PATH"]

        def use(commands, cache):
            host.environment["PATH"] = f"{commands}{os.pathsep}{usual_path}"
            host.config.write_text(_config(host, cache, firecracker_for_tests() if production else None))

        use(commands := install_release(wheel, folder / "venv"), guest_cache)
        host.run("agentenv", "setup")
        undo.callback(host.shut_down)
        host.start_agent()
        assert str(commands) in Path(f"/proc/{host.agent_pid()}/cmdline").read_text()
        yield Upgrade(host, lambda: use(AGENTENV.parent, TODAYS_GUEST_CACHE))


# The lab. Its package is replaced in place, as pip would replace it, since the installed units name its path.

_LAB_FOLDER = Path("/var/tmp/upgrade")
_EXCHANGE_PACKAGES = """
    site=$1 commands=$2 incoming=$3 outgoing=$4
    mkdir -p "$outgoing/bin"
    mv "$site"/agentenv* "$outgoing"
    mv "$commands"/agentenv* "$outgoing/bin"
    mv "$incoming"/agentenv* "$site"
    mv "$incoming"/bin/agentenv* "$commands"
"""


@contextmanager
def _in_lab(host, folder):
    wheel, guest_cache = build_release()
    released, todays, kept_home = (_LAB_FOLDER / name for name in ("released", "todays", "home"))

    def exchange_packages(incoming, outgoing):
        host.sh(_EXCHANGE_PACKAGES, Path("/", lab_image.SITE), "/usr/local/bin", incoming, outgoing)

    def use_todays_package():
        if host.execute(["test", "-e", str(todays / "bin/agentenv")]).returncode == 0:
            exchange_packages(todays, released)

    def write_config(text):
        host.sh('printf %s "$2" >"$1"', lab_image.CONFIG, text)

    def uninstall():
        """The agent stops first, which empties its pool: uninstall refuses while any VM runs."""
        host.start_agent()
        host.clear()
        host.stop_agent()
        host.run("agentenv", "uninstall")

    def upgrade():
        use_todays_package()
        host.run("agentenv", "install")

    with ExitStack() as undo:
        undo.callback(host.run, "sync")  # a later test cuts the power
        undo.callback(host.run, "rm", "-rf", _LAB_FOLDER)
        _send(host, _lab_files(wheel, guest_cache, folder), _LAB_FOLDER)

        uninstall()
        undo.callback(host.run, "agentenv", "install")
        host.run("mv", host.home, kept_home)
        undo.callback(host.sh, 'rm -rf "$2"; mv "$1" "$2"', kept_home, host.home)
        undo.callback(write_config, host.run("cat", lab_image.CONFIG))
        write_config(_config(host, _LAB_FOLDER / "cache", "/usr/local/bin/firecracker", listen="0.0.0.0:7480"))
        exchange_packages(released, todays)
        undo.callback(use_todays_package)

        host.run("agentenv", "setup")
        host.run("agentenv", "install")
        undo.callback(uninstall)
        # The release's setup has discarded any other build from its cache, so today's are added only now.
        _send(host, _builds(TODAYS_GUEST_CACHE, except_in=guest_cache), _LAB_FOLDER)
        yield Upgrade(host, upgrade)


def _lab_files(wheel, guest_cache, folder):
    """As tar's arguments: the release's package in `released`, and its builds in `cache`."""
    package = folder / "released"
    pip("install", "--no-deps", "--no-index", "--no-compile", "--root-user-action=ignore", f"--target={package}", wheel)
    for script in (package / "bin").iterdir():
        script.write_text("#!/usr/bin/python3\n" + script.read_text().partition("\n")[2])
    return ["-C", folder, package.name, *_builds(guest_cache)]


def _builds(cache, except_in=None):
    """As tar's arguments: what setup would otherwise build, which the lab cannot, under the name `cache`.

    `runtime` is left out, since it is only a stage on the way to `boot`.
    """
    builds = [path.relative_to(cache) for path in cache.glob("*/*") if path.is_dir() and path.parent.name != "runtime"]
    wanted = [f"./{build}" for build in builds if not (except_in and (except_in / build).exists())]
    return [r"--transform=s,^\./,cache/,S", "-C", cache, *wanted] if wanted else []


def _send(host, tar_arguments, target):
    """Through the port of the tests' registry, which is the only one that the lab can reach."""
    if not tar_arguments:
        return
    # tar would wait for the connection's end, which the emulator's relay need not pass on.
    unpack = 'set -o pipefail; mkdir -p "$1"; head -c "$3" <"/dev/tcp/${2/://}" | tar -x --touch -f - -C "$1"'
    (listener,) = host.listen_as_registry()
    with ThreadPoolExecutor(1) as thread, listener, tempfile.TemporaryFile() as archive:
        subprocess.run(["tar", "-c", "--sparse", "-f", "-", *tar_arguments], stdout=archive, check=True)
        unpacking = thread.submit(host.sh, unpack, target, host.registry, os.fstat(archive.fileno()).st_size)
        listener.settimeout(20 * host.scale)
        with listener.accept()[0] as connection:
            connection.settimeout(60 * host.scale)
            archive.seek(0)
            connection.sendfile(archive)
            unpacking.result()
