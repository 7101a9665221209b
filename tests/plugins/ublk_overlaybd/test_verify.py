"""`agentenv verify`, on homes that no agent is using."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from agentenv_host.plugin.templates import Template
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.snapshots.kept import KeptTable
from agentenv_host.state.database import open_database
from agentenv_host.templates.names import TemplateNames
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from tests.hosts.damage import Damage
from tests.hosts.host import AGENTENV
from tests.plugins.ublk_overlaybd.test_layer_store import BLOCK, layer_of, strip_checksums
from tests.released.home import unpack
from tests.snapshots.test_compaction import EMPTY


def verify(home, *arguments):
    environment = os.environ | {"AGENTENV_HOME": str(home), "AGENTENV_CONFIG": os.devnull}
    return subprocess.run([AGENTENV, "verify", *arguments], env=environment, capture_output=True, text=True)


async def test_it_names_each_damage_and_what_needs_it(tmp_path):
    store = LayerStore(tmp_path / "layers", tmp_path / "live")
    base, pulled, captured, old = (layer_of(store, bytes([fill]) * BLOCK) for fill in range(1, 5))
    strip_checksums(store.path(old.id))
    async with open_database(tmp_path) as database:
        await (catalog := Catalog(database)).start()
        names = TemplateNames(database, catalog)
        async with catalog.lease() as lease:
            built = await lease.add(lambda _: EMPTY.changed(image=(base,)))
            await names.assign(Template("built", "default", built.id))
            await lease.cache("memory", await lease.add(lambda _: EMPTY.changed(image=(captured,))), of_image=built)
            await lease.cache("image", await lease.add(lambda _: EMPTY.changed(image=(base, pulled))))
            await names.assign(Template("pulled", "1", None, source="image"))
            taken = await lease.add(lambda _: EMPTY.changed(image=(old,)), b"state")
            await names.assign(Template("taken", "default", taken.id, sandbox_id="any"))
            await KeptTable(database, catalog, None).put("volume 1234 first", taken, "default")
    sound = verify(tmp_path)
    assert (sound.returncode, sound.stdout) == (
        0,
        "Checked 4 layers and 4 snapshots: 0 damaged.\nWithout checksums: 1 of the layers, and 0 of the snapshots.\n",
    )

    Damage("flip", BLOCK, b"\0").do_to(store.path(base.id))
    Damage("cut", BLOCK, b"").do_to(store.path(captured.id))
    store.path(pulled.id).unlink()
    with closing(sqlite3.connect(tmp_path / "state.db")) as db, db:
        db.execute("UPDATE snapshots SET vmm_state = NULL")
    done = verify(tmp_path, "--json")
    found = {
        each["problem"].partition(":")[0]: {f"{user['kind']} {user['name']}" for user in each["affects"]}
        for each in json.loads(done.stdout)["damaged"]
    }
    assert done.returncode == 1
    assert found == {
        f"layer {store.path(base.id)} is damaged": {"template built:default", "template pulled:1", "cache image"},
        f"layer {store.path(captured.id)} is damaged": {"template built:default", "cache a capture"},
        f"layer {store.path(pulled.id)} is missing": {"template pulled:1", "cache image"},
        f"the VMM state of snapshot {taken.id} is damaged": {"snapshot taken:default", "volume 1234"},
    }
    assert f"{pulled.id}.lsmt is missing\n  cache: image\n  template: pulled:1\n" in verify(tmp_path).stdout


def test_a_home_of_the_first_release_is_sound_and_has_no_checksums(tmp_path):
    unpack(tmp_path)
    report = json.loads(verify(tmp_path / "home", "--json").stdout)
    assert report["damaged"] == []
    assert report["layers"] == report["layers_without_checksums"] > 0
    assert report["snapshots"] == report["snapshots_without_checksums"] > 0

    with closing(sqlite3.connect(tmp_path / "home/state.db")) as db, db:
        db.execute("UPDATE snapshots SET manifest = substr(manifest, 2) WHERE rowid = 1")
    assert "the manifest of snapshot" in verify(tmp_path / "home").stdout


@pytest.mark.parametrize(("content", "words"), [(None, "No such file"), (b"junk" * 100, "not a database")])
def test_a_home_without_a_database_fails(tmp_path, content, words):
    if content:
        (tmp_path / "state.db").write_bytes(content)
    done = verify(tmp_path)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False)
