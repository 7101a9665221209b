import pytest

from tests.plugins.oci.access import open_source
from tests.plugins.ublk_overlaybd import lazy_layers


@pytest.fixture
def packed(tmp_path):
    with (tmp_path / "packed").open("w+b") as scratch:
        yield lazy_layers.pack(tmp_path, scratch)


@pytest.fixture
def push(registry_proxy, tmp_path):
    source = open_source(registry_proxy, tmp_path)
    return lambda blob, name="remote:1": lazy_layers.push(source, f"{registry_proxy.address}/{name}", blob)


@pytest.fixture
def blob(push, packed):
    return push(packed)


@pytest.fixture
def reader(registry_proxy, blob, tmp_path):
    reader = lazy_layers.Reader(tmp_path, blob)
    registry_proxy.passed.clear()
    return reader
