import pytest

_CHECKS = "atomicity", "census", "simulation", "transitions"
pytest.register_assert_rewrite(*(f"tests.orchestration.{module}" for module in _CHECKS))

from tests.orchestration.census import assert_nothing_is_left  # noqa: E402
from tests.orchestration.contents import write  # noqa: E402
from tests.orchestration.operations import Create  # noqa: E402
from tests.orchestration.simulation import simulation  # noqa: E402
from tests.orchestration.transitions import assert_transitions_are_sound  # noqa: E402


@pytest.fixture
def plugins():
    """Besides the one with the providers."""
    return []


@pytest.fixture
def sim(plugins):
    """Whatever the test has done, its sandboxes can then be killed, and leave nothing."""
    with simulation(*plugins) as sim:
        yield sim
        assert not sim.calls.armed, "a fault has not fired"
        sim.calls.failing.clear()
        sim.calls.slow_s.clear()
        assert_nothing_is_left(sim)
        assert_transitions_are_sound(sim)


@pytest.fixture
def sandbox(sim):
    """The id of one that runs, and holds something of its own."""
    write(sim, sandbox_id := sim.do(Create()))
    sim.settle()
    return sandbox_id
