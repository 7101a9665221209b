"""Unmodified clients, pointed at the agent by their environment alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agentenv_plugins.debian.build_cache import cached
from tests.hosts.binaries import SDKS, sdk_site
from tests.hosts.host import CACHE

pytestmark = pytest.mark.portable

CLIENTS = Path(__file__).with_name("clients")
JAVASCRIPT_SDK = "2.62.1"


def succeeds(host, argv, **environment):
    done = subprocess.run(
        argv, env=os.environ | host.client_environment() | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("release", [*SDKS, pytest.param("newest", marks=pytest.mark.full)])
def test_the_python_sdk(host, tmp_path, release):
    with sdk_site(release, tmp_path if release == "newest" else CACHE) as site:
        output = succeeds(host, [sys.executable, "-S", CLIENTS / "tour.py", release], PYTHONPATH=str(site))
    assert output.startswith("ended:")
    assert "sandbox was killed or reached its end of life" in output


def test_the_javascript_sdk(host):
    def install(output, _):
        subprocess.run(["npm", "install", "--silent", f"--prefix={output}", f"e2b@{JAVASCRIPT_SDK}"], check=True)

    with cached(CACHE / "e2b-javascript", JAVASCRIPT_SDK, install) as project:
        assert succeeds(host, ["node", shutil.copy(CLIENTS / "tour.mjs", project)]) == "ended\n"


def test_tls_and_a_domain_are_all_that_the_sdk_needs(host, tmp_path):
    certificate, key, hosts = (tmp_path / name for name in ("certificate.pem", "key.pem", "hosts"))
    host.run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=DNS:*.sandbox.invalid", "-addext", "basicConstraints=CA:FALSE"),
        *("-out", certificate, "-keyout", key),
    )
    tls = {"listen": "127.0.0.1:443", "certificate": str(certificate), "key": str(key)}
    with host.configured(agent={"domain": "sandbox.invalid", "tls": tls}):
        assert "E2B_API_URL" not in host.run("agentenv", "env")
        script = 'touch "$1"; mount --bind "$1" /etc/hosts; eval "$(agentenv env)"; SSL_CERT_FILE=$2 python3 "$3" "$4"'
        client = ["unshare", "--mount", "bash", "-ec", script, "bash", hosts, certificate, CLIENTS / "over_tls.py"]
        assert host.run(*client, host.create().sandbox_id) == "over TLS\n204\n"
