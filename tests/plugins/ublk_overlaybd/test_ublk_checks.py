import pytest

from agentenv_plugins.ublk_overlaybd.storage import ublk_checks


@pytest.mark.parametrize(
    ("release", "lacks"),
    [("6.1.0-31-amd64", ["Linux 6.5"]), ("6.12.9+deb13", []), ("6.18.4-arch1", ["a kernel on"]), ("6.18.40", [])],
)
def test_kernels_that_cannot_run_ublk_are_known_before_any_device_is_added(release, lacks):
    unmet = [check.need for check in ublk_checks(release) if check.fix == "upgrade the kernel" and not check.met]
    assert [need[: len(start)] for need, start in zip(unmet, lacks, strict=True)] == lacks
