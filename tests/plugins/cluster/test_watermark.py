from unittest.mock import AsyncMock

import pytest

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.files import write_whole
from agentenv_plugins.cluster import watermark
from agentenv_plugins.cluster.watermark import Watermark


async def test_an_etcd_that_went_back_stays_refused_until_it_is_another_cluster(tmp_path):
    mark = Watermark(tmp_path / "mark")
    mark.advance("first", 100)
    await mark.check("first", AsyncMock(return_value=100))
    for revision in (99, 101):
        with pytest.raises(ConflictError, match="gone back"):
            await mark.check("first", AsyncMock(return_value=revision))
        mark = Watermark(tmp_path / "mark")
    await mark.check("second", AsyncMock(return_value=1))


async def test_an_advance_during_a_save_is_saved_by_the_next(tmp_path, monkeypatch):
    def write_while_it_advances(*arguments, **options):
        write_whole(*arguments, **options)
        mark.advance("first", 200)

    monkeypatch.setattr(watermark, "write_whole", write_while_it_advances)
    mark = Watermark(tmp_path / "mark")
    mark.advance("first", 100)
    mark.save()
    mark.save()
    with pytest.raises(ConflictError, match="before revision 200"):
        await Watermark(tmp_path / "mark").check("first", AsyncMock(return_value=150))


async def test_the_mark_never_goes_down_nor_forgets_that_etcd_went_back(tmp_path):
    mark = Watermark(tmp_path / "mark")
    mark.advance("one", 9)
    mark.advance("one", 2)
    for revision in (8, 20):
        with pytest.raises(ConflictError):
            await mark.check("one", AsyncMock(return_value=revision))
        mark.advance("one", 10)


async def test_neither_a_mark_that_advances_during_the_read_nor_one_stale_read_condemns_etcd(tmp_path):
    async def overtaken():
        mark.advance("one", 11)
        return 10

    mark = Watermark(tmp_path / "mark")
    mark.advance("one", 9)
    await mark.check("one", overtaken)
    await mark.check("one", AsyncMock(side_effect=[10, 11]))
    with pytest.raises(ConflictError):
        await mark.check("one", AsyncMock(return_value=10))
