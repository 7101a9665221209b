"""Harbor, an RL harness, builds and scores the task under examples/."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from agentenv_plugins.debian.build_cache import cached
from tests.hosts.host import CACHE, REPOSITORY
from tests.images import stock

pytestmark = [pytest.mark.portable, pytest.mark.full]

RELEASE = "0.26.0"


def install(output, _):
    """Harbor needs Python 3.12, which Debian 12 lacks."""
    if sys.version_info >= (3, 12):
        subprocess.run([sys.executable, "-m", "venv", output / "python"], check=True)
    else:
        assert shutil.which("micromamba"), "this test needs Python 3.12, or micromamba to install that"
        create = ["micromamba", "create", "-qy", "-p", output / "python", "-c", "conda-forge", "python=3.12", "pip"]
        subprocess.run(create, check=True)
    subprocess.run([output / "python/bin/python", "-m", "pip", "-q", "install", f"harbor[e2b]=={RELEASE}"], check=True)


def test_the_oracle_scores_1_and_a_broken_solution_0(host, registry, tmp_path):
    registry.publish("hub/library/python:3.13-slim", stock.debian())
    task = shutil.copytree(REPOSITORY / "examples/harbor_task", tmp_path / "task")
    offline = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}

    def reward(jobs):
        done = subprocess.run(
            [
                *(folder / "python/bin/python", folder / "python/bin/harbor", "run", "--jobs-dir", jobs),
                *("--path", task, "--agent", "oracle", "--env", "e2b"),
            ],
            env=os.environ | host.client_environment() | offline,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        (trial,) = (json.loads(path.read_text()) for path in jobs.glob("*/*/result.json"))
        assert trial["exception_info"] is None
        return trial["verifier_result"]["rewards"]["reward"]

    with cached(CACHE / "harbor", RELEASE, install) as folder:
        assert reward(tmp_path / "right") == 1
        (task / "solution/solve.sh").write_text("#!/bin/bash\nsed -i 's/sorted/list/' /app/stats.py\n")
        assert reward(tmp_path / "broken") == 0
    built = [name for name, template in host.templates().items() if name != "base" and not template["source"]]
    assert len(built) == 1, "the second trial used the first one's build"
