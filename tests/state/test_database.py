import sqlite3
from contextlib import closing

import pytest

from agentenv_host.plugin.errors import HostError
from agentenv_host.state.database import MIGRATIONS, open_database


async def test_a_transaction_is_whole_or_absent_and_outlasts_a_reopen(tmp_path):
    def claim(*numbers):
        return lambda db: [db.execute("INSERT INTO slots VALUES (?, '', '')", (number,)).close() for number in numbers]

    async with open_database(tmp_path) as database:
        await database.run(claim(1))
        with pytest.raises(sqlite3.IntegrityError):
            await database.run(claim(2, 1))
    async with open_database(tmp_path) as database:
        assert await database.run(lambda db: db.execute("SELECT number FROM slots").fetchall()) == [(1,)]
        assert await database.run(lambda db: db.execute("PRAGMA user_version").fetchone()) == (len(MIGRATIONS),)


async def test_a_newer_schema_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS) + 1}")
    with pytest.raises(HostError, match="newer agent"):
        async with open_database(tmp_path):
            pass
