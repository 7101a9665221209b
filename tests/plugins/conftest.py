import pytest


@pytest.fixture
def registry_proxy(bare_registry):
    with bare_registry.on_loopback() as registry_proxy:
        yield registry_proxy
