from types import SimpleNamespace

import pytest

from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.errors import GuestError
from agentenv_host.state import metrics
from agentenv_plugins.builder.guest_commands import run
from agentenv_plugins.builder.masking import Mask


async def exits(command, on_output):
    return 3


async def is_lost(command, on_output):
    raise GuestError("the VM stopped")


@pytest.mark.parametrize(("execute", "fault"), [(exits, "workload"), (is_lost, "host")])
async def test_a_step_that_fails_by_itself_is_not_counted_against_the_host(execute, fault):
    def failures():
        labels = {"operation": "job", "fault": fault}
        return metrics.REGISTRY.get_sample_value("agentenv_operation_failures_total", labels) or 0

    before = failures()
    with pytest.raises(GuestError, match="failed to run command 'make'"), metrics.operation("job"):
        await run(SimpleNamespace(execute=execute), Command(("make",), "root"), print, name="make")
    assert failures() == before + 1


@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_a_secret_is_in_neither_the_log_nor_the_error_however_the_output_is_cut(size):
    output = b"a first line\n" + b"x" * 1995 + b"second-line" * 3 + b"\n{ first line"

    async def execute(command, on_output):
        for start in range(0, len(output), size):
            on_output(output[start : start + size])
        return 1

    said, mask = [], Mask([b"{\r\n  first line\r\nsecond-line"])
    with pytest.raises(GuestError, match=r"a \*{4} / x+ / .*\{ \*{4}"):
        await run(SimpleNamespace(execute=execute), Command(("a",), "root"), said.append, name="a", mask=mask)
    assert set("".join(said)) == set("a x*{")


@pytest.mark.parametrize("size", [1000, 1 << 16])
async def test_secrets_of_many_lines_or_of_one_long_line_are_hidden_in_much_output(size):
    """A search for each line in turn would compare 10**11 bytes here."""
    many, long = b"\n".join(b"%05d" % number for number in range(80_000)), b"1a" * 50_000
    output = b"x 00007 x\n" * 100_000 + b"x" + long + b"x\n"

    async def execute(command, on_output):
        for start in range(0, len(output), size):
            on_output(output[start : start + size])
        return 0

    said, mask = [], Mask([many, long])
    await run(SimpleNamespace(execute=execute), Command(("a",), "root"), said.append, name="a", mask=mask)
    assert (said[:100_000], "".join(said[100_000:])) == (["x **** x"] * 100_000, "x****")


def test_secrets_that_overlap_are_both_hidden():
    assert Mask([b"abcdef", b"defghi"]).apply(b"-abcdefghi-", 11, 0) == (b"-****-", 0)
