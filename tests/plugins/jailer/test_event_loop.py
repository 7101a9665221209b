"""A `stat` of a FUSE file waits for the block server, so the rest of the agent must not wait for that `stat`."""

from pathlib import Path

import pytest

from agentenv_host.plugin.supervisor import Bind
from agentenv_plugins.jailer.jail import VmJail
from tests.plugins.blocking import is_on_the_loop


@pytest.mark.parametrize("only_block_devices", [False, True])
async def test_the_storage_providers_files_are_looked_at_off_the_event_loop(tmp_path, monkeypatch, only_block_devices):
    def recording_stat(path, **options):
        if path in sources:
            calls.append(is_on_the_loop())
        return real_stat(path, **options)

    sources, calls, real_stat = [tmp_path / "disk", tmp_path / "memory"], [], Path.stat
    for source in sources:
        source.touch()
    monkeypatch.setattr(Path, "stat", recording_stat)
    jail, binds = (
        VmJail(tmp_path / "root", {}, 0, "unit", "id", None),
        [Bind(s, f"/vm/{s.name}", False) for s in sources],
    )
    await jail.expose_all(binds, only_block_devices=only_block_devices)
    assert calls == [False, False]
    assert sorted(path.name for path in tmp_path.glob("root/vm/*")) == (
        [] if only_block_devices else ["disk", "memory"]
    )
