"""The first `run_code` after a create, beside the second.

An emulator translates each instruction anew in every VM, and the lab maps each page slowly at its first touch. That is
a cost of any first call, so a command that needs no Jupyter is measured in the same way.
"""

from statistics import median

from benchmarks.bare import settle
from benchmarks.rows import Row, timed

ROUNDS = 3
PLOT = "import pandas; table = pandas.DataFrame({'a': range(100)}); table.plot(); table.describe()"


def _code(code, results):
    def call(host, sandbox):
        done = sandbox.run_code(code, timeout=300 * host.scale)
        assert (done.error, len(done.results)) == (None, results), done

    return call


def _command(host, sandbox):
    assert sandbox.commands.run("python3 -c 'print(2)'", timeout=300 * host.scale).stdout == "2\n"


def _first_and_second_ms(host, call):
    settle(host)
    sandbox = host.interpreter()
    times = [timed(lambda: call(host, sandbox))[0] for _ in range(2)]
    sandbox.kill()
    return times


def measure(host):
    host.set_up_extra("code-interpreter")
    cases = [
        ("First run_code, 1 + 1", _code("1 + 1", 1), 2),
        ("First run_code, a table and a plot", _code(PLOT, 2), 2),
        ("First command, for comparison", _command, None),
    ]
    return [
        Row(name, *map(median, zip(*(_first_and_second_ms(host, call) for _ in range(ROUNDS)), strict=True)), target)
        for name, call, target in cases
    ]
