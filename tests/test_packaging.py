"""Both ways of installing give a product that works away from the repository."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distributions

import pytest

from agentenv_host.cli.installation import TARGETS
from agentenv_plugins.debian.base_image import base_digest
from agentenv_plugins.debian.guest_files import guest_digest
from tests.hosts.binaries import client_wheel, copy_sources, pip, project_wheel

PROBE = """
import agentenv_host, agentenv_plugins.ublk_overlaybd.engine as engine, pathlib, sys
from agentenv_plugins.debian import base_image
from agentenv_plugins.debian import guest_files
package = pathlib.Path(agentenv_host.__file__).parent
assert package.is_relative_to(sys.prefix) and engine.__file__.startswith(sys.prefix)
print(guest_files.guest_digest(), base_image.base_digest(), *sorted(p.name for p in package.glob("data/systemd/*")))
"""


def wheel(_):
    return str(project_wheel())


def git_url(folder):
    copy_sources(folder / "repository")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "--message=all"]):
        subprocess.run(["git", *command], cwd=folder / "repository", check=True)
    return f"git+file://{folder / 'repository'}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_has_its_plugins_guest_files_and_units(tmp_path, source):
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    pip(f"--python={prefix}/bin/python", "install", "--no-deps", source(tmp_path))
    # The dependencies are borrowed. A folder named like this has its own .pth files ignored, so the editable
    # install does not come with them.
    next(prefix.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(*argv):
        environment = os.environ | {"AGENTENV_HOME": str(tmp_path / "home")}
        return subprocess.run(argv, cwd=tmp_path, env=environment, capture_output=True, text=True)

    probe = run(prefix / "bin/python", "-c", PROBE)
    assert probe.stdout.split() == [guest_digest(), base_digest(), *sorted(TARGETS)], probe.stderr
    assert "proxy: http" in run(prefix / "bin/agentenv", "doctor").stdout


@pytest.mark.slow
def test_the_client_is_pure_python_and_needs_nothing_of_the_host(tmp_path):
    built = client_wheel(tmp_path)
    assert built.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(built) as archive:
        archive.extractall(tmp_path / "installed")
    assert "agentenv-host" not in str(list(next(distributions(path=[str(tmp_path / "installed")])).requires))
    probe = "import sys, agentenv_client.copying as c, agentenv_client.leased_sandbox; print(c.__file__, *sys.modules)"
    place, *modules = subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path / "installed").split()
    assert place.startswith(bytes(tmp_path))
    assert b"agentenv_host" not in modules
