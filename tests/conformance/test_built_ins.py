"""The built-in providers that need no VM and run on any host pass their suites."""

import pytest

from agentenv_host.testing.density import DensitySuite
from agentenv_host.testing.network import NetworkingSuite
from agentenv_host.testing.proxy import ProxySuite
from agentenv_host.testing.storage import StorageSuite
from tests.conformance.offers import OciSuite, offered


class TestFuse(StorageSuite):
    @pytest.fixture
    def make_provider(self):
        return offered("storage", "fuse")


class TestNetns(NetworkingSuite):
    @pytest.fixture
    def make_provider(self):
        return offered("network", "netns")


class TestBalloon(DensitySuite):
    @pytest.fixture
    def make_provider(self):
        return offered("density", "balloon")


class TestHttp(ProxySuite):
    @pytest.fixture
    def make_provider(self):
        return offered("proxy", "http")


class TestOci(OciSuite):
    @pytest.fixture
    def make_provider(self):
        return offered("images", "oci")
