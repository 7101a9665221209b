import pytest

from agentenv_host.plugin.errors import ConflictError
from agentenv_plugins.cluster.watermark import Watermark


def test_an_etcd_that_went_back_stays_refused_until_it_is_another_cluster(tmp_path):
    mark = Watermark(tmp_path / "mark")
    mark.rise("first", 100)
    mark.check("first", 100)
    for revision in (99, 101):
        with pytest.raises(ConflictError, match="gone back"):
            mark.check("first", revision)
        mark = Watermark(tmp_path / "mark")
    mark.check("second", 1)
