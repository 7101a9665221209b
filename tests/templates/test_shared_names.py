import pytest

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.templates import Template
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import open_database
from agentenv_host.templates.names import TemplateNames

SIZE = {"cpu_count": 1, "memory_mib": 128}
MANIFEST = Manifest(layer_format="", size=SIZE, disk_mib=1, defaults={"user": "root"}, image=())


async def test_a_name_that_the_cluster_took_without_saying_so_still_has_its_snapshot(tmp_path):
    async def share(changes):
        taken.update(changes)
        raise UnavailableError("timed out")

    taken = {}
    async with open_database(tmp_path) as database:
        await (catalog := Catalog(database)).start()
        names = TemplateNames(database, catalog, share)
        async with catalog.lease() as lease:
            snapshot = await lease.add(lambda _: MANIFEST)
            with pytest.raises(UnavailableError):
                await names.assign(Template("name", "tag", snapshot.id))
        await catalog.drop_unreferenced()
        await names.mirror(taken, complete=True)
        assert (await names.get("name:tag")).snapshot_id == snapshot.id

        await names.mirror({}, complete=True)
        await catalog.drop_unreferenced()
        assert await catalog.peek(snapshot.id) is None
