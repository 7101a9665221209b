"""A short round of each target. It takes the same course on every run of the same code, so a failure is no chance."""

import pytest

from tests.fuzz.runner import TARGETS, fuzz

pytestmark = pytest.mark.slow

RUNS = {"lsmt": 300, "tar": 150, "ext4": 150, "dns": 500, "proxy_requests": 500, "proxy_replies": 500, "envd_http": 500}
RUNS_OF_THE_QUICK = 3000


def seeded(module, extension, folder, runs):
    """Without the values that comparisons have seen, since some of those are addresses."""
    return fuzz(module, extension, folder, ["-seed=1", f"-runs={runs}", "-use_cmp=0", "-use_memmem=0"])


@pytest.mark.parametrize("name", TARGETS)
def test_a_seeded_round_finds_no_fault(name, tmp_path, request):
    runs = RUNS.get(name, RUNS_OF_THE_QUICK) * (20 if request.config.getoption("full") else 1)
    result = seeded(f"tests.fuzz.targets.{name}", TARGETS[name], tmp_path, runs)
    assert not result.failed, result.log.read_text(errors="replace")[-8000:]
    assert result.runs >= runs
    assert any((tmp_path / "corpus").iterdir()), "no mutation has reached new code"


@pytest.mark.parametrize(
    ("name", "extension", "report"),
    [("lost_byte", None, "AssertionError"), ("overrun", "engine", "AddressSanitizer: heap-buffer-overflow")],
)
def test_a_planted_fault_is_found_by_a_mutation_that_is_kept(name, extension, report, tmp_path):
    result = seeded(f"tests.fuzz.planted.{name}", extension, tmp_path, 100_000)
    assert result.failed
    assert report in result.log.read_text(errors="replace")
    (kept,) = tmp_path.glob("crash-*")
    assert kept.read_bytes() not in [seed.read_bytes() for seed in (tmp_path / "seeds").iterdir()]
