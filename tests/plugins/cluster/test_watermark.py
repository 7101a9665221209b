import pytest

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.files import write_whole
from agentenv_plugins.cluster import watermark
from agentenv_plugins.cluster.watermark import Watermark


def test_an_etcd_that_went_back_stays_refused_until_it_is_another_cluster(tmp_path):
    mark = Watermark(tmp_path / "mark")
    mark.advance("first", 100)
    mark.check("first", 100)
    for revision in (99, 101):
        with pytest.raises(ConflictError, match="gone back"):
            mark.check("first", revision)
        mark = Watermark(tmp_path / "mark")
    mark.check("second", 1)


def test_an_advance_during_a_save_is_saved_by_the_next(tmp_path, monkeypatch):
    def write_while_it_advances(*arguments, **options):
        write_whole(*arguments, **options)
        mark.advance("first", 200)

    monkeypatch.setattr(watermark, "write_whole", write_while_it_advances)
    mark = Watermark(tmp_path / "mark")
    mark.advance("first", 100)
    mark.save()
    mark.save()
    with pytest.raises(ConflictError, match="before revision 200"):
        Watermark(tmp_path / "mark").check("first", 150)
