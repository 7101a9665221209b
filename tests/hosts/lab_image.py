"""The lab's disk. All that can be is built out here, where nothing is emulated."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

from agentenv_plugins.debian import packages
from agentenv_plugins.debian.build_cache import cached
from agentenv_plugins.ext4 import writer
from tests.hosts.binaries import firecracker_for_tests, pip, project_wheel
from tests.hosts.host import AGENTENV, CACHE, REPOSITORY, config_text
from tests.hosts.lab_system import HAS_UBLK, SYSTEM

FILES = Path(__file__).with_name("lab_files")
HOME = Path("/var/lib/agentenv")
CONFIG = Path("/etc/agentenv/config.toml")
REGISTRY = "10.0.2.100:5000"
DISK_BYTES = 8 << 30
SITE = f"usr/local/lib/python{SYSTEM.python}/dist-packages"
PACKAGES = [
    *("dbus", "systemd", "systemd-sysv", "udev", "e2fsprogs", "iproute2", "nftables", "procps", "strace"),
    *("ca-certificates", "python3", "python3-systemd", "liburing2"),
]


def lab_config(**options):
    inside = {"firecracker_binary": "/usr/local/bin/firecracker", "agent": {"listen": "0.0.0.0:7480"}}
    return config_text(HOME, production=True, has_ublk=HAS_UBLK, registry=REGISTRY, **inside, **options)


def build_disk(folder, *, scale, memory_mib):
    """Debian, our wheel, and a home that the portable stack has set up."""
    disk, extras = folder / "lab.ext4", folder / "extras"
    subprocess.run(["cp", "--sparse=always", _debian_with_dependencies(), disk], check=True)

    pip(
        "install",
        "--no-deps",
        "--no-compile",
        "--root-user-action=ignore",
        f"--target={extras / SITE}",
        project_wheel(),
    )
    for script in (extras / SITE / "bin").iterdir():
        _put(extras / "usr/local/bin" / script.name, "#!/usr/bin/python3\n" + script.read_text().partition("\n")[2])
    _put(extras / "usr/local/bin/firecracker", firecracker_for_tests().read_bytes())
    _put(extras / "usr/local/bin/lab-commands", (FILES / "commands.py").read_text())
    _put(extras / "etc/systemd/system/lab-commands.service", (FILES / "lab-commands.service").read_text(), 0o644)
    common = {"scale": scale, "memory_mib": memory_mib}
    _put(extras / CONFIG.relative_to("/"), lab_config(**common))

    config = folder / "outside.toml"
    config.write_text(config_text(extras / HOME.relative_to("/"), production=False, registry=REGISTRY, **common))
    subprocess.run([AGENTENV, "setup"], env=os.environ | {"AGENTENV_CONFIG": str(config)}, check=True)

    with subprocess.Popen(["tar", "-C", extras, "-c", "."], stdout=subprocess.PIPE) as tar:
        writer.apply_tar(disk, tar.stdout)
    assert tar.returncode == 0
    shutil.rmtree(extras)
    return disk


def _put(path, content, mode=0o755):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(mode)


def _debian_with_dependencies():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    wheels = [name for name in project["dependencies"] if not name.startswith("systemd-python")]
    script = FILES / "customize.sh"

    def build(output, scratch):
        site, tar = scratch / "site", scratch / "root.tar"
        target = [f"--target={site}", f"--python-version={SYSTEM.python}", "--only-binary=:all:"]
        pip("install", "--no-compile", "--root-user-action=ignore", *target, *wheels)
        hooks = [
            f'mkdir -p "$1/{SITE}"',
            f"sync-in {shlex.quote(str(site))} /{SITE}",
            f'chroot "$1" sh -eu < {shlex.quote(str(script))}',
        ]
        options = ["--quiet", "--mode=unshare", "--variant=minbase", f"--keyring={packages.KEYRING}"]
        options += [f"--include={','.join(PACKAGES)}", *(f"--customize-hook={hook}" for hook in hooks)]
        subprocess.run(["mmdebstrap", *options, SYSTEM.suite, tar], check=True)
        writer.format_image(output / "root.ext4", DISK_BYTES)
        with tar.open("rb") as stream:
            writer.apply_tar(output / "root.ext4", stream)

    digest = hashlib.sha256(repr([wheels, PACKAGES, DISK_BYTES, script.read_text()]).encode()).hexdigest()
    with cached(CACHE / f"lab-{SYSTEM.suite}", digest, build) as folder:
        return folder / "root.ext4"
