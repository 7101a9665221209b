"""I/O on a device waits for the block server, so the rest of the agent must not wait for that I/O."""

import asyncio
import os

import pytest

from agentenv_host.plugin.host import Host
from agentenv_plugins.ublk_overlaybd.client import BlockServer
from agentenv_plugins.ublk_overlaybd.storage import OverlaybdSettings, UblkStorage
from tests.plugins.blocking import calls_on_the_loop


@pytest.fixture
def storage(tmp_path, monkeypatch):
    """Its block server answers every call with the path of a plain file."""

    async def call(self, method, **arguments):
        return str(device)

    (device := tmp_path / "device").touch()
    monkeypatch.setattr(BlockServer, "call", call)
    return UblkStorage(Host(tmp_path, tmp_path, "00000000", 1, None, {"overlaybd": OverlaybdSettings()}))


async def test_the_cache_of_a_root_disk_is_dropped_off_the_event_loop(storage, monkeypatch):
    calls = calls_on_the_loop(monkeypatch, os, "posix_fadvise")
    await storage.prepare_disk(0, 1 << 20)
    await storage.attach_disk(0, 0, ())
    assert calls == [False]


async def test_an_extra_drive_was_never_blank_and_has_no_cache_to_drop(storage, monkeypatch):
    calls = calls_on_the_loop(monkeypatch, os, "posix_fadvise")
    await storage.attach_disk(0, 1, ())
    assert calls == []


async def test_a_flush_takes_neither_the_event_loop_nor_a_thread_that_creates_need(storage, monkeypatch):
    calls, pooled = calls_on_the_loop(monkeypatch, os, "fsync"), calls_on_the_loop(monkeypatch, asyncio, "to_thread")
    await storage.flush_disk(0, 0)
    assert (calls, pooled) == ([False], [])
