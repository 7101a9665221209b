import pytest


@pytest.fixture
def door(bare_registry):
    with bare_registry.on_loopback() as door:
        yield door
