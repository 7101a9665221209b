"""Many paused sandboxes, made from a few without running any."""

import os
import uuid
from dataclasses import replace

from agentenv_host.sandboxes.records import RecordStore
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import open_database
from agentenv_host.state.ids import new_id


async def multiply_paused(home, count):
    """Until the home has `count`, whose ids are returned. No agent may be running, and all must be paused.

    Each copy has its own metadata, snapshot and top layers. The files of those layers are hard links.
    """

    def with_own_top(layers):
        top = replace(layers[-1], id=str(uuid.uuid4()))
        os.link(home / f"layers/{layers[-1].id}.lsmt", home / f"layers/{top.id}.lsmt")
        return (*layers[:-1], top)

    def copy_of(manifest):
        memory = manifest.memory.model_copy(update={"layers": with_own_top(manifest.memory.layers)})
        return manifest.changed(changes=with_own_top(manifest.changes), memory=memory)

    async with open_database(home) as database:
        catalog, store = Catalog(database), RecordStore(database)
        await catalog.start()
        async with catalog.lease() as lease:
            records = await store.all()
            originals = [(record, await lease.get(record.snapshot_id)) for record in records]
            for number in range(len(records), count):
                record, snapshot = originals[number % len(originals)]
                copy = await lease.add(lambda _, snapshot=snapshot: copy_of(snapshot.manifest), snapshot.vmm_state)
                own = {"metadata": {"task": str(number)}, "started_at": record.started_at + number / 1e5}
                records.append(record.changed(id=new_id(), snapshot_id=copy.id, **own))
            await store.save(*records, durable=True)
    return [record.id for record in records]
