import asyncio
import os

import pytest

from agentenv_host.plugin import periodic
from agentenv_plugins.builder.uploads import Uploads

NAME = "0123456789abcdef"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "uploads"


@pytest.fixture
def uploads(folder):
    return Uploads(folder, limit_bytes=1 << 20)


async def body(content):
    yield content


async def test_a_build_can_read_an_upload_that_another_client_is_sending_again(uploads, folder, monkeypatch):
    def link_as_a_build_reads(*arguments, link=os.link, **options):
        read.extend(uploads.chunks(NAME))
        link(*arguments, **options)

    read = []
    await uploads.put(NAME, body(b"first"))
    monkeypatch.setattr(os, "link", link_as_a_build_reads)
    await uploads.put(NAME, body(b"second"))
    assert (read, list(uploads.chunks(NAME))) == ([b"first"], [b"second"])
    assert os.listdir(folder) == [NAME]


async def test_sweeping_goes_on_after_a_failure(uploads, folder, monkeypatch, caplog):
    monkeypatch.setattr(periodic, "RETRY_S", 0)
    folder.rmdir()
    sweeping = asyncio.create_task(uploads.sweep_forever())
    await asyncio.sleep(0)
    assert "cannot delete old uploads" in caplog.text

    folder.mkdir()
    (folder / NAME).touch()
    os.utime(folder / NAME, (0, 0))
    await asyncio.sleep(0)
    assert os.listdir(folder) == []
    sweeping.cancel()
