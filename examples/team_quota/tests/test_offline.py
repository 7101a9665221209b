import pytest

from agentenv_host.testing.network import OfflineNetworkingSuite
from team_quota.offline import OfflineNetworking


class TestOffline(OfflineNetworkingSuite):
    @pytest.fixture
    def make_provider(self):
        return OfflineNetworking
