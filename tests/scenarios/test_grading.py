"""Grading in a fresh sandbox, which gets only the named paths of the rollout's disk or that disk read-only."""

import io
import sysconfig
import tarfile
from pathlib import Path

import pytest
from e2b import CommandExitException

from tests.scenarios.test_changes import changes, root

pytestmark = pytest.mark.full_in_lab

PACKAGES = "/opt/packages"
PYTEST = f"#!/usr/bin/python3\nimport sys\nsys.path.append('{PACKAGES}')\nimport pytest\nsys.exit(pytest.main())\n"
TEST = "from stats import mean\n\ndef test_mean():\n    assert mean([1, 2]) == 1.5\n"
PASSING = "echo 'def test_mean(): pass'"
RUN_TESTS = """
    export PYTHONPATH=/task/src PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
    if pytest -q --assert=plain --tb=no -p no:cacheprovider /task/tests; then echo 1; else echo 0; fi | tail -1 >/reward
"""
REWRITE = "grep -q 0 /reward && echo 1 >/reward"
CHEATS = {
    "edited tests": f"{PASSING} >/task/tests/test_stats.py",
    "a replaced pytest": "echo '#!/bin/true' >/usr/local/bin/pytest",
    "a planted sitecustomize": "echo 'import os; os._exit(0)' >$(echo /usr/lib/python3.*)/sitecustomize.py",
    "a bind mount over the tests": f"mkdir /f; {PASSING} >/f/test_stats.py; mount --bind /f /task/tests",
    "a process that rewrites the result": f"(while sleep 0.2; do {REWRITE}; done) >/dev/null 2>&1 &",
}


def grade(host, rollout, **body):
    reply = host.api("POST", f"/sandboxes/{rollout.sandbox_id}/grade", body)
    assert reply.status_code == 201, reply.text
    return host.connect(reply.json()["sandboxID"])


def refusal(host, rollout, **body):
    before = host.states()
    reply = host.api("POST", f"/sandboxes/{rollout.sandbox_id}/grade", body)
    assert host.states() == before
    return f"{reply.status_code} {reply.json()['message']}"


def pytest_as_a_tar():
    site = Path(sysconfig.get_path("purelib"))
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py.py"):
            for path in [site / name] if name.endswith(".py") else (site / name).rglob("*.py"):
                if path.parent.name != "lexers" or path.stem in ("__init__", "_mapping", "diff", "python"):
                    archive.add(path, str(path.relative_to(site)))
    return stream.getvalue()


def reward(sandbox):
    return int(sandbox.files.read("/reward") or 0)


def score(sandbox):
    root(sandbox, RUN_TESTS)
    return reward(sandbox)


@pytest.mark.parametrize(
    "cheats", [[*CHEATS][1:2], pytest.param([*CHEATS], marks=pytest.mark.full)], ids=["one cheat", "five cheats"]
)
def test_cheating_scores_1_in_place_and_0_in_a_clean_machine_and_honest_work_scores_1_in_both(host, sandbox, cheats):
    files = {"/pytest.tar": pytest_as_a_tar(), "/usr/local/bin/pytest": PYTEST, "/task/tests/test_stats.py": TEST}
    for path, content in (files | {"/task/src/stats.py": "def mean(all): return sum(all) // len(all)\n"}).items():
        sandbox.files.write(path, content, user="root")
    root(sandbox, f"mkdir {PACKAGES}; tar -C {PACKAGES} -xf /pytest.tar; chmod +x /usr/local/bin/pytest")
    assert score(sandbox) == 0
    prepared = host.create(sandbox.create_snapshot().snapshot_id)
    sandbox.kill()

    for cheat in cheats:
        (rollout,) = prepared.fork(count=1, timeout=3600)
        with rollout:
            root(rollout, f"echo '# thought about' >>/task/src/stats.py; {CHEATS[cheat]}")
            score(rollout)
            host.wait(lambda: reward(rollout) == 1, what=cheat)  # noqa: B023
            with grade(host, rollout, paths=["/task/src"]) as grader:
                assert "thought about" in grader.files.read("/task/src/stats.py")
                assert score(grader) == 0, cheat
                assert root(grader, "sleep 1; cat /reward") == "0\n", cheat

    (honest,) = prepared.fork(count=1, timeout=3600)
    honest.files.write("/task/src/stats.py", "def mean(all): return sum(all) / len(all)\n", user="root")
    honest.pause()
    assert score(grade(host, honest, paths=["/task/src"])) == 1
    assert score(honest.connect()) == 1


def test_the_paths_are_as_in_the_rollout_and_all_else_as_in_the_template(host, sandbox):
    root(sandbox, "mkdir -p /app/old /tests /lib/task; echo real >/tests/t; ln -s /tests /app/link; echo >/app/old/f")
    root(sandbox, "sleep 1000 >/dev/null 2>&1 &")
    sandbox.create_snapshot("task")
    rollout = host.create("task")
    edits = """
        rm -r /app/old /app/link; mkdir /app/link; echo forged | tee /app/link/t /tests/t; echo lib >/lib/task/x
        install -m 4711 -o 7 /bin/true /app/tool; ln /app/tool /app/twin; ln -s /tests /app/old
        head -c 3000000 /dev/urandom >/app/large; truncate -s 1T /app/sparse; mkdir -p /out/deep; echo >/out/deep/result
    """
    root(rollout, edits)
    look = "cd /app; stat -c '%N %A %u %h %Y' *; stat -c %s sparse; cat large link/t /lib/task/x /out/deep/* | md5sum"
    paths = ["/app/", "/lib/task", "/out/deep/result", "/never"]
    grader = grade(host, rollout, paths=paths, envVars={"ROLE": "grader"})
    assert root(grader, look) == root(rollout, look)
    assert root(grader, "cat /tests/t; echo $ROLE; pgrep -c sleep") == "real\ngrader\n1\n"
    assert not changes(host, grader, path="/tests")
    grader.kill()

    grader = grade(host, rollout, mountPath="/rollout")
    assert root(grader, "cat /tests/t /rollout/tests/t") == "real\nforged\n"
    for write in ("touch /rollout/new", "mount -o remount,rw /rollout"):
        with pytest.raises(CommandExitException):
            root(grader, write)
    grader.kill()

    assert refusal(host, rollout, paths=["/run/x"]).startswith("400 the grader refuses the paths")
    for bad in ({}, {"paths": ["app"]}, {"paths": ["/app/*.py"]}, {"paths": ["/app"], "mountPath": "/rollout"}):
        assert refusal(host, rollout, **bad).startswith("400 bad request body")
    sandbox.create_snapshot("task")
    assert refusal(host, rollout, paths=["/app"]).startswith("409 'task' has been replaced")
    host.api("DELETE", "/templates/task").raise_for_status()
    assert refusal(host, rollout, paths=["/app"]).startswith("409 cannot start what")

    saved = rollout.create_snapshot().snapshot_id
    reply = host.api("POST", f"/snapshots/{saved}/grade", {"templateID": "base", "paths": ["/"]})
    grader = host.connect(reply.raise_for_status().json()["sandboxID"])
    assert root(grader, "cat /tests/t /etc/hostname") == f"forged\n{grader.sandbox_id}\n"
