"""The S3 store's suite. test_store.py runs it, from a namespace that can reach the server."""

import json
import os

import pytest

from agentenv_host.state.ids import new_id
from agentenv_host.testing.store import StoreSuite
from agentenv_plugins.s3.settings import S3Settings
from tests.conformance.offers import offered


class TestS3(StoreSuite):
    @pytest.fixture
    def settings(self):
        return [S3Settings(prefix=new_id(), **json.loads(os.environ["S3_SETTINGS"]))]

    @pytest.fixture
    def make_provider(self):
        return offered("store", "s3")
