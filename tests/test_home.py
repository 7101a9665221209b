import pytest

from agentenv_host.home import stored_node_id
from agentenv_host.plugin.errors import InvalidError


def test_a_node_keeps_its_id_and_refuses_one_that_others_could_not_route_by(tmp_path):
    assert stored_node_id(tmp_path) == stored_node_id(tmp_path)
    (tmp_path / "node_id").write_text("worker-1\n")
    with pytest.raises(InvalidError, match="node_id must hold eight hex digits"):
        stored_node_id(tmp_path)
