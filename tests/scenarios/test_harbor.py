"""Harbor, an RL harness, builds and scores tasks: through our environment class, and through its own for E2B."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tomllib
import uuid

import pytest

from agentenv_plugins.debian.build_cache import cached
from tests.hosts.binaries import client_wheel, pip
from tests.hosts.host import CACHE, REPOSITORY
from tests.hosts.internet import FIRST, PORT, SECOND, internet_around
from tests.images import stock
from tests.scenarios.docker_templates import TASK, publish_services, set_up_docker

pytestmark = [pytest.mark.portable, pytest.mark.full]

CLIENT = tomllib.loads((REPOSITORY / "client/pyproject.toml").read_text())["project"]
REQUIREMENTS = "harbor[e2b]==0.26.0", *CLIENT["dependencies"], *CLIENT["optional-dependencies"]["harbor"]
OURS = "--env", "agentenv_client.harbor:AgentenvEnvironment", "--environment-kwarg", "build_memory_mb=128"
PYTHON = "python:3.13-slim"

SETTINGS = """
[environment]
docker_image = "service:1"
cpus = 1.5
memory_mb = 383
storage_mb = 30000
workdir = "/work"
env = { GIVEN = "${FROM_OUTSIDE}" }
network_mode = "allowlist"
allowed_hosts = ["first.test"]

[agent]
user = "nobody"

[verifier]
network_mode = "no-network"
"""
REACH = f"reach() {{ (read -r </dev/tcp/$1/{PORT}) 2>/dev/null && echo open || echo closed; }}\n"
REPORT = f"""#!/bin/bash
{REACH}
echo $(id -un) $PWD $GIVEN $(./greet) $(cat /tmp/started) $(nproc) \\
    $(reach first.test) $(reach {SECOND}) >/logs/agent/report
"""
CHECK = f"""#!/bin/bash
{REACH}
echo $(id -un) $(reach {FIRST}) >/logs/verifier/report
awk '/MemTotal/ {{ print int($2 / 1024) }}' /proc/meminfo >/logs/verifier/memory
df -m --output=avail / | tail -1 >/logs/verifier/disk
ln -s /etc/passwd /logs/verifier/outward
[ -e /logs/agent/report ]; echo $((1 - $?)) >/logs/verifier/reward.txt
"""


def install(output, _):
    """Harbor needs Python 3.12, which Debian 12 lacks."""
    if sys.version_info >= (3, 12):
        subprocess.run([sys.executable, "-m", "venv", output / "python"], check=True)
    else:
        assert shutil.which("micromamba"), "this test needs Python 3.12, or micromamba to install that"
        create = ["micromamba", "create", "-qy", "-p", output / "python", "-c", "conda-forge", "python=3.12", "pip"]
        subprocess.run(create, check=True)
    subprocess.run([output / "python/bin/python", "-m", "pip", "-q", "install", *REQUIREMENTS], check=True)


class Harbor:
    def __init__(self, python, client, host, folder):
        self._python, self._client, self._folder = python, client, folder
        offline = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(folder)}
        self._environment = os.environ | host.client_environment() | offline | {"PYTHONPATH": str(client)}

    def _call(self, program, *arguments, **variables):
        environment = self._environment | variables
        return subprocess.run([self._python, program, *arguments], env=environment, capture_output=True, text=True)

    def prepare(self, *arguments, **variables):
        program = self._client / "bin/agentenv-harbor"
        return self._call(program, "prepare", "--build-memory-mb=128", *arguments, **variables)

    def trials(self, path, agent, *options):
        """The result of each, with its `folder`."""
        jobs = self._folder / f"jobs-{uuid.uuid4()}"
        arguments = "run", "--yes", "--jobs-dir", jobs, "--path", path, "--agent", agent, *options
        done = self._call(self._python.with_name("harbor"), *arguments, FROM_OUTSIDE="given")
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(path.read_text()) | {"folder": path.parent} for path in sorted(jobs.glob("*/*/result.json"))]


def rewards(trials):
    assert [trial["exception_info"] for trial in trials] == [None] * len(trials)
    return [trial["verifier_result"]["rewards"]["reward"] for trial in trials]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    pip("install", "--no-deps", "--no-index", "--no-compile", f"--target={folder}/installed", client_wheel(folder))
    return folder / "installed"


@pytest.fixture
def harbor(host, registry, client, tmp_path):
    registry.publish(f"hub/library/{PYTHON}", stock.debian())
    with cached(CACHE / "harbor", hashlib.sha256(repr(REQUIREMENTS).encode()).hexdigest(), install) as folder:
        yield Harbor(folder / "python/bin/python", client, host, tmp_path)


def example(folder, changes=None):
    """`changes` has the new text of files, or None for those to remove."""
    shutil.copytree(REPOSITORY / "examples/harbor_task", folder)
    for name, text in (changes or {}).items():
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
    return folder


def builds(host):
    """How many each template that was built here has had."""
    built = [name for name, template in host.templates().items() if name != "base" and not template["source"]]
    return [len(host.api("GET", f"/templates/{name.partition(':')[0]}/builds").json()) for name in built]


def test_the_oracle_scores_1_and_doing_nothing_0_and_all_trials_share_one_build(host, harbor, tmp_path):
    task = example(tmp_path / "task")
    assert rewards(harbor.trials(task, "oracle", *OURS, "--n-attempts=2", "--n-concurrent=2")) == [1, 1]
    assert rewards(harbor.trials(task, "nop", *OURS)) == [0]
    assert (builds(host), host.states()) == ([1], {})


def test_a_prebuilt_image_gets_the_tasks_settings_and_runs_its_entrypoint(host, registry, harbor, tmp_path):
    entrypoint = ["sh", "-c", 'sleep 5; echo $GIVEN "$@" >/tmp/started; exec "$@"', "entrypoint"]
    healthcheck = {"Test": ["CMD", "test", "-s", "/tmp/started"]}
    registry.publish("hub/library/service:1", stock.debian().plus(Entrypoint=entrypoint, Healthcheck=healthcheck))
    files = {"environment/Dockerfile": None, "environment/greet": "#!/bin/sh\necho hello\n"}
    task = example(
        tmp_path / "task", files | {"task.toml": SETTINGS, "solution/solve.sh": REPORT, "tests/test.sh": CHECK}
    )
    with internet_around(host):
        (trial,) = harbor.trials(task, "oracle", *OURS)
    assert rewards([trial]) == [1]
    agent, verifier = trial["folder"] / "agent", trial["folder"] / "verifier"
    assert (agent / "report").read_text() == "nobody /work given hello given sh -c sleep infinity 2 open closed\n"
    assert (verifier / "report").read_text() == "root closed\n"
    assert 300 < int((verifier / "memory").read_text()) <= 384
    assert int((verifier / "disk").read_text()) >= 30_000
    assert not os.path.lexists(verifier / "outward")


def test_a_dataset_is_prepared_ahead_and_its_failures_are_listed(host, harbor, tmp_path):
    dataset, small = tmp_path / "dataset", "[environment]\nmemory_mb = 512\n"
    separate = f'artifacts = ["/app/stats.py"]\n{small}docker_image = "{PYTHON}"\nworkdir = "/app"\n'
    changes = {
        "task.toml": f'{separate}[verifier]\nenvironment_mode = "separate"\n',
        "environment/Dockerfile": None,
        "tests/Dockerfile": f"FROM {PYTHON}\nWORKDIR /app\nCOPY test.sh /tests/\n",
    }
    good = example(dataset / "nested/good", changes)
    failures = {
        "run agentenv setup-docker": {"environment/docker-compose.yaml": "services: {}\n"},
        "line 2": {"environment/Dockerfile": f"FROM {PYTHON}\nMISTAKE x\n"},
        "exit status 3": {"environment/Dockerfile": f"FROM {PYTHON}\nRUN exit 3\n"},
        "absent": {"task.toml": f'{small}docker_image = "absent:1"\n'},
        "GPU": {"task.toml": f"{small}gpus = 1\n"},
        "line 1": {"task.toml": "not TOML\n"},
    }
    broken = [example(dataset / f"broken-{number}", each) for number, each in enumerate(failures.values())]

    done = harbor.prepare(dataset)
    assert (done.returncode, "[7/7]" in done.stderr, "1 of 7 tasks are ready" in done.stderr) == (1, True, True), done
    for line, task, reason in zip(done.stdout.splitlines(), broken, failures, strict=True):
        assert line.startswith(f"{task}: ")
        assert reason in line

    jobs, again = host.api("GET", "/builds").json(), harbor.prepare("--json", good)
    assert (again.returncode, json.loads(again.stdout)[0]["templates"][0]) == (0, PYTHON)
    assert rewards(harbor.trials(good, "oracle", *OURS)) == [1]
    assert host.api("GET", "/builds").json() == jobs
    assert harbor.prepare(good, AGENTENV_API_KEY="wrong").stderr == "Error: the X-API-Key header is wrong\n"


def test_a_compose_task_is_prepared_ahead_and_scores_the_oracle_1_and_doing_nothing_0(host, registry, harbor):
    set_up_docker(host)
    publish_services(registry)
    done = harbor.prepare("--verbose", "--compose-memory-mb=512", TASK, FROM_OUTSIDE="given")
    assert done.returncode == 0, done.stdout + done.stderr
    jobs, options = host.api("GET", "/builds").json(), (*OURS, "--environment-kwarg", "compose_memory_mb=512")

    (trial,) = harbor.trials(TASK, "oracle", *options)
    assert rewards([trial, *harbor.trials(TASK, "nop", *options)]) == [1, 0]
    report = (trial["folder"] / "verifier/report").read_text()
    assert report == f"apples|7 1 /app given $5 at given {256 << 20}\n"
    assert [path.read_text() for path in trial["folder"].rglob("PG_VERSION")] == ["17\n"]
    assert (host.api("GET", "/builds").json(), host.states()) == (jobs, {})


def test_harbors_own_class_for_e2b_scores_the_oracle_1_and_a_broken_solution_0(host, harbor, tmp_path):
    task = example(tmp_path / "task")
    assert rewards(harbor.trials(task, "oracle", "--env", "e2b")) == [1]
    (task / "solution/solve.sh").write_text("#!/bin/bash\nsed -i 's/sorted/list/' /app/stats.py\n")
    assert rewards(harbor.trials(task, "oracle", "--env", "e2b")) == [0]
    assert builds(host) == [1]
