import random

from agentenv_plugins.cli.measurement import show, summary
from agentenv_plugins.cli.trial import Sample


def test_percentiles_are_by_nearest_rank_and_a_missing_phase_took_no_time():
    samples = [Sample(number, {"boot": 7} if number > 196 else {}) for number in range(1, 201)]
    random.Random(0).shuffle(samples)
    boot = {"p50_ms": 0, "p95_ms": 0, "p99_ms": 7}
    assert summary(samples) == {"p50_ms": 100, "p95_ms": 190, "p99_ms": 198, "samples": 200, "phases": {"boot": boot}}


def test_the_table_has_phases_under_their_operation_and_owns_up_to_emulation(capsys):
    report = {"template": "base", "count": 1, "concurrency": 1, "cpu_count": 1, "memory_mib": 512}
    report |= {"vmm": {"name": "qemu", "version": "7.2", "cpu": "any"}}
    report["operations"] = {"create": summary([Sample(12.34, {"vmm": 5})])}
    for emulated in (False, True):
        show(report | {"emulated": emulated})
        _, _, operation, phase, *rest = capsys.readouterr().out.splitlines()
        assert (operation.split(), phase.split()) == (["create", *["12.3"] * 3], ["vmm", *["5.0"] * 3])
        assert ["emulates" in line for line in rest] == [True] * emulated
