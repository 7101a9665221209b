"""examples/team_quota, installed as its users would install it, extends an agent that knows nothing of it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from e2b import CommandExitException, RateLimitException, SandboxException

from tests.hosts import internet
from tests.hosts.binaries import pip
from tests.hosts.host import REPOSITORY
from tests.scenarios.shell import run

pytestmark = pytest.mark.portable


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files beside its source."""
    return shutil.copytree(REPOSITORY / "examples/team_quota", tmp_path_factory.mktemp("example") / "source")


@pytest.fixture(scope="module")
def installed(source):
    target = source.with_name("installed")
    pip("install", "--no-deps", "--no-build-isolation", "--no-index", f"--target={target}", source)
    shutil.rmtree(source / "team_quota")
    return target


def test_its_own_tests_pass_with_the_conformance_suite_among_them(source, installed):
    argv = [sys.executable, "-m", "pytest", "-v", f"--basetemp={source}/scratch"]
    done = subprocess.run(argv, cwd=source, env=os.environ | {"PYTHONPATH": str(installed)}, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert b"TestOffline::test_there_is_no_way_out_without_a_policy" in done.stdout


def test_its_quota_route_command_and_provider_work(host, installed):
    def create(team):
        return host.create(metadata={"team": team}, allow_internet_access=False, retries=0)

    def agentenv(*arguments):
        done = host.cli(*arguments, PYTHONPATH=str(installed))
        assert done.returncode == 0, done.stderr
        return done.stdout

    with host.with_plugins(installed, team_quota={"limits": {"red": 1, "blue": 1}}, providers={"network": "offline"}):
        with pytest.raises(SandboxException, match=r"400.*no way out"):
            host.create(metadata={"team": "red"})
        with pytest.raises(SandboxException, match=r"403.*no known team"):
            create("green")

        red = create("red")
        assert run(red, "echo $((6 * 7))") == "42\n"
        with pytest.raises(CommandExitException, match="Network is unreachable"):
            run(red, f"echo >/dev/tcp/{internet.FIRST}/{internet.PORT}")
        with pytest.raises(RateLimitException, match="team red is at its limit of 1"):
            create("red")
        (child,) = host.api("POST", f"/sandboxes/{red.sandbox_id}/fork", {}).json()
        assert child["error"]["code"] == 429

        usage = [{"team": "blue", "used": 0, "limit": 1}, {"team": "red", "used": 1, "limit": 1}]
        assert host.api("GET", "/plugins/team_quota/usage").json() == usage
        assert json.loads(agentenv("quota", "--json")) == usage
        assert agentenv("quota").splitlines()[-1].split() == ["red", "1", "1"]

        create("blue")
        red.pause()
        create("red")
        with pytest.raises(RateLimitException, match="team red"):
            red.connect(retries=0)
