"""Starting a store waits for a disk or a network filesystem, and the event loop must not."""

import os
from pathlib import Path

from agentenv_plugins.s3.bucket import BucketStore
from agentenv_plugins.s3.folder import FolderStore
from agentenv_plugins.s3.settings import S3Settings
from tests.plugins.blocking import calls_on_the_loop


async def test_a_folder_is_prepared_off_the_event_loop(tmp_path, monkeypatch):
    made, listed = (calls_on_the_loop(monkeypatch, Path, name) for name in ("mkdir", "iterdir"))
    await FolderStore(tmp_path).start()
    assert (made, listed) == ([False], [False])


async def test_the_keys_of_a_bucket_are_synced_off_the_event_loop(tmp_path, monkeypatch):
    calls = calls_on_the_loop(monkeypatch, os, "fsync")
    await BucketStore(S3Settings(bucket="unused"), tmp_path / "s3.json", 1).start()
    assert set(calls) == {False}
