"""Every test here uses real VMs, and fails if it leaves anything on the host."""

from pathlib import Path

import pytest

from tests.hosts import open_host
from tests.hosts.census import Baseline
from tests.hosts.keeper import Keeper


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.vm)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (host := (item.funcargs or {}).get("host")):
        try:
            report.sections.append(("the host's log", host.log()))
        except OSError as error:
            report.sections.append(("the host's log", f"cannot be read: {error}"))
    return report


@pytest.fixture(scope="session")
def host(request, tmp_path_factory):
    with open_host(request.config.getoption("stack"), tmp_path_factory.mktemp("host")) as host:
        yield host


def _drop_own_captures(request, host):
    """Setup makes one for `base`, and so does a rollback to it."""
    if request.config.getoption("shared_guest"):
        host.sql("DELETE FROM cached_snapshots WHERE key GLOB 'memory *'")


@pytest.fixture(scope="session")
def baseline(request, host):
    _drop_own_captures(request, host)
    return Baseline(host)


@pytest.fixture
def registry(host, bare_registry):
    """A real one, to which the host has logged in."""
    with bare_registry.serving(host) as door:
        yield door


@pytest.fixture(autouse=True)
def _leaves_nothing(request, host, baseline):
    yield
    _drop_own_captures(request, host)
    host.clear()
    baseline.wait_for_return()


@pytest.fixture
def amount(request, host):
    """Picks a count or size: `amount(quick, full, lab=(quick, full))`."""

    def pick(quick, full, *, lab):
        return (lab if host.emulated_twice else (quick, full))[request.config.getoption("full")]

    return pick


@pytest.fixture
def sandbox(host):
    return host.create()


@pytest.fixture
def keeper(host, sandbox):
    return Keeper.start(host, sandbox)
