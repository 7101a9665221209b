import pytest

from agentenv_plugins.ublk_overlaybd.storage import ublk_checks

TOO_OLD, CRASHES, MAY_CRASH = ("Linux 6.5", "refused"), ("does not crash", "refused"), ("some builds", "warned")


@pytest.mark.parametrize(
    ("release", "lacks"),
    [
        ("6.1.0-31-amd64", [TOO_OLD]),
        ("6.12.9+deb13", []),
        ("6.17.0-1015-azure", [CRASHES]),
        ("6.17.0-1017-aws", [CRASHES]),
        ("6.17.0-22-generic", [MAY_CRASH]),
        ("6.17.9-arch1-1", []),
        ("6.18.4-arch1", [CRASHES]),
        ("6.18.5", [CRASHES]),
        ("6.18.40", []),
    ],
)
def test_kernels_that_cannot_run_ublk_are_known_before_any_device_is_added(release, lacks):
    unmet = [check for check in ublk_checks(release) if check.fix == "upgrade the kernel" and not check.met]
    for check, (words, outcome) in zip(unmet, lacks, strict=True):
        assert words in check.need
        assert ("warned" if check.optional else "refused") == outcome
