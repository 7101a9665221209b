import pytest

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.state.database import open_database
from agentenv_host.state.home import exclusive_use, stored_api_key, stored_node_id


def test_a_node_keeps_its_id_and_refuses_one_that_others_could_not_route_by(tmp_path):
    assert stored_node_id(tmp_path) == stored_node_id(tmp_path)
    (tmp_path / "node_id").write_text("worker-1\n")
    with pytest.raises(InvalidError, match="node_id must hold eight hex digits"):
        stored_node_id(tmp_path)


async def test_its_secrets_are_private_even_in_a_folder_that_was_made_open_to_all(tmp_path):
    tmp_path.chmod(0o755)
    with exclusive_use(tmp_path):
        stored_api_key(tmp_path)
        async with open_database(tmp_path):
            modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["api_key", "lock", "state.db", "state.db-shm", "state.db-wal"], 0o600)
