"""Works out from the plain tables, the slow way, all that the database's triggers keep up to date."""

import json
from collections import defaultdict


class Recount:
    def __init__(self, db):
        self._db = db
        self.sizes = dict(db.execute("SELECT layer_id, stored_bytes FROM snapshot_layers"))
        self.layers = defaultdict(set)
        for snapshot_id, layer_id in db.execute("SELECT snapshot_id, layer_id FROM snapshot_layers"):
            self.layers[snapshot_id].add(layer_id)
        self.records = [json.loads(text) for text in self._column("record FROM sandboxes")]
        stopped = {record["snapshot_id"] for record in self.records if record["paused"] or record["hibernated"]}
        self.of_sandboxes = {record[key] for record in self.records for key in ("snapshot_id", "memory_snapshot_id")}
        self.named = self._column("snapshot_id FROM templates")
        self.cached = self._column("snapshot_id FROM cached_snapshots")
        uncounted = self._layers_of(self.named | stopped) | self._column("tools_layer_id FROM guest")
        self.counted = self._layers_of(self.cached) - uncounted

    def _column(self, what):
        return {value for (value,) in self._db.execute(f"SELECT {what}")}

    def _layers_of(self, snapshot_ids):
        return {layer_id for snapshot_id in snapshot_ids for layer_id in self.layers[snapshot_id]}

    def bytes_of(self, layer_ids):
        return sum(self.sizes[layer_id] for layer_id in layer_ids)

    def check(self):
        column = self._column
        assert column("id FROM counted_layers") == self.counted
        assert column("bytes FROM cache") == {self.bytes_of(self.counted)}
        referenced = self.named | self.cached | self.of_sandboxes
        assert column("id FROM unreferenced_snapshots") == column("id FROM snapshots") - referenced
        wanted = column("snapshot_id FROM templates WHERE recipe IS NULL AND snapshot_id IS NOT NULL")
        wanted |= {record["snapshot_id"] for record in self.records if record["paused"]}
        assert column("id FROM unsent_snapshots") == wanted - column("snapshot_id FROM stored_objects")
        used = column("key FROM stored_objects") | column("key FROM known_layers")
        assert column("id FROM unused_objects") == column("key FROM pins WHERE NOT doomed") - used
        assert column("id FROM unused_jobs") == column("id FROM jobs") - column("build_id FROM templates")
        assert not column("id FROM loose_layers") & self.sizes.keys()

    def keys_left_by_trim(self, limit_bytes):
        """The least recently used go until the rest fit, but none whose counted layers are all in use."""
        rows = self._db.execute(
            "SELECT key, snapshot_id FROM cached_snapshots LEFT JOIN uses ON id = snapshot_id "
            "ORDER BY max(used_at, coalesce(at, 0)), image_id IS NULL, cached_snapshots.rowid"
        )
        left = {key: self.layers[snapshot_id] & self.counted for key, snapshot_id in rows}
        in_use = self._layers_of(self.of_sandboxes) | self._column("id FROM leases")
        for key, layers in list(left.items()):
            if self.bytes_of(set().union(*left.values())) > limit_bytes and not layers <= in_use:
                del left[key]
        return set(left)
