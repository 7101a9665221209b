"""The template `code-interpreter-v1`. Its server's logic is in tests/code_interpreter."""

import json

import pytest
from e2b import Template

from agentenv_plugins.debian.extra_images import code_interpreter_archive
from tests.hosts.host import CACHE
from tests.scenarios.shell import run

pytestmark = pytest.mark.full

DRAW = "import numpy, random; f'{random.random()} {numpy.random.rand()}'"


def text_of(host, sandbox, code, **options):
    done = sandbox.run_code(code, timeout=120 * host.scale, **options)
    assert not done.error, done.error
    return done.text or "".join(done.logs.stdout)


def test_tables_and_plots_come_back_and_variables_survive_a_pause_and_a_fork(host):
    host.set_up_extra("code-interpreter")
    sandbox, sibling = host.interpreter(envs={"WHO": "it's me"}), host.interpreter()
    ours, theirs = (text_of(host, each, DRAW).split() for each in (sandbox, sibling))
    assert not set(ours) & set(theirs)
    sibling.kill()

    code = "import pandas; table = pandas.DataFrame({'a': [1, 2]}); table.plot(); table"
    table, plot = sandbox.run_code(code, timeout=120 * host.scale).results
    assert (table.data, plot.chart.elements[0].points) == ({"a": [1, 2]}, [(0, 1), (1, 2)])
    assert plot.png
    assert text_of(host, sandbox, 'echo "$WHO" $PWD', language="bash") == "it's me /home/user\n"

    compiled_again = "find /usr/local/lib/*/*/pandas/core -name '*.pyc' -newer /usr/local/bin/start-code-interpreter"
    assert run(sandbox, compiled_again) == ""

    sandbox.pause()
    sandbox.connect(timeout=3600)
    (child,) = sandbox.fork(timeout=3600)
    text_of(host, child, "table.a *= 10")
    ask = "import os; print(table.a.sum(), os.environ['WHO'], os.environ['E2B_SANDBOX_ID'])"
    assert text_of(host, child, ask) == f"30 it's me {child.sandbox_id}\n"
    assert text_of(host, sandbox, ask) == f"3 it's me {sandbox.sandbox_id}\n"


@pytest.mark.portable
def test_setup_builds_it_without_an_agent_and_a_template_from_it_has_a_server_that_comes_back(host):
    with code_interpreter_archive(CACHE / "guest", print):  # here, since the host's namespace has no way out
        host.stop_agent()
    try:
        printed = host.run("agentenv", "setup", "--with=code-interpreter", "--json")
    finally:
        host.start_agent()
    assert json.loads(printed) == {"home": str(host.home)}
    assert host.templates()["code-interpreter-v1"]["public"]

    derived = Template().from_template("code-interpreter-v1").run_cmd("echo 'N = 42' >own.py")
    Template.build(derived, "derived", cpu_count=1, memory_mb=768, **host.sdk_options())
    sandbox = host.interpreter("derived")
    assert text_of(host, sandbox, "import own; own.N") == "42"

    run(sandbox, "sudo pkill -9 -f '^python3 -P -m code_interpreter'")
    host.wait(lambda: run(sandbox, "curl -s localhost:49999/health || true") == "OK", 600)
    assert sandbox.run_code("own").error.name == "NameError"
    assert run(sandbox, "pgrep -cf '[i]pykernel_launcher'") == "1\n"
