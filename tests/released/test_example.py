"""examples/team_quota stands for the plugins that others wrote for the release, so it may not be edited to keep up.

tests/scenarios/test_example_plugin.py installs it and runs it with VMs.
"""

import subprocess
import sys

from tests.released.listings import EXAMPLE, example_digests, released


def test_it_is_as_it_was_released():
    assert example_digests() == released("example"), "show anything new in another example"


def test_its_own_tests_pass(tmp_path):
    argv = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run"]
    done = subprocess.run(argv, cwd=EXAMPLE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
