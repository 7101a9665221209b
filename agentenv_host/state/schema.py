"""The tables of the database, as the migrations that make them."""


def _on_change(name: str, statements: str, *columns: str) -> str:
    """Triggers that run the statements, with ? as the column's value, for each row that comes, changes or goes."""
    return "".join(
        f'CREATE TRIGGER "{name} {table}.{column} {event} {row}" AFTER {event} ON {table} '
        f"BEGIN {statements.replace('?', f'{row}.{column}')}; END;"
        for table, column in (each.split(".") for each in columns)
        for event, row in (("INSERT", "new"), ("UPDATE", "new"), (f"UPDATE OF {column}", "old"), ("DELETE", "old"))
    )


def _renewing(table: str, *columns: str) -> str:
    renew = f"DELETE FROM {table} WHERE id = ?; INSERT INTO {table} SELECT * FROM {table}_view WHERE id = ?"
    return _on_change(table, renew, *columns)


def _materialized(table: str, *columns: str) -> str:
    """A table that always equals the view `<table>_view`. The columns are where the view looks for a row's `id`."""
    create = f"CREATE TABLE {table} AS SELECT * FROM {table}_view; CREATE INDEX {table}_by_id ON {table} (id);"
    return create + _renewing(table, *columns)


_OWNERS = "templates.snapshot_id", "sandboxes.snapshot_id", "cached_snapshots.snapshot_id"
_RENEW_CLAIM = """
    UPDATE snapshot_layers SET claim = (SELECT claim FROM claims WHERE id = ?)
    WHERE snapshot_id = ? AND claim != (SELECT claim FROM claims WHERE id = ?)
"""
_RENEW_LAYER = """
    DELETE FROM counted_layers WHERE id = ?;
    INSERT INTO counted_layers SELECT * FROM (
        SELECT layer_id, stored_bytes, claim FROM snapshot_layers WHERE layer_id = ? ORDER BY claim DESC LIMIT 1
    ) WHERE claim IN (1, 2) AND layer_id NOT IN (SELECT tools_layer_id FROM guest);
    DELETE FROM loose_layers WHERE id = ?;
    INSERT INTO loose_layers SELECT ? WHERE NOT EXISTS (SELECT 1 FROM snapshot_layers WHERE layer_id = ?)
"""

MIGRATIONS = (
    """
    CREATE TABLE snapshots (
        id TEXT PRIMARY KEY,
        manifest TEXT NOT NULL,
        depth INTEGER NOT NULL,  -- its longest chain, for compaction to find
        vmm_state BLOB
    );
    CREATE INDEX snapshots_by_depth ON snapshots (depth);
    CREATE TABLE snapshot_layers (
        snapshot_id TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        layer_id TEXT NOT NULL,
        stored_bytes INTEGER NOT NULL,
        remote INTEGER NOT NULL,
        PRIMARY KEY (snapshot_id, layer_id)
    ) WITHOUT ROWID;
    CREATE INDEX snapshots_by_layer ON snapshot_layers (layer_id);

    CREATE TABLE cached_snapshots (
        key TEXT PRIMARY KEY,
        snapshot_id TEXT NOT NULL REFERENCES snapshots,
        image_id TEXT REFERENCES snapshots ON DELETE CASCADE,  -- what it is of no use without
        used_at REAL NOT NULL
    );
    CREATE INDEX cache_by_snapshot ON cached_snapshots (snapshot_id);
    CREATE INDEX cache_by_image ON cached_snapshots (image_id);
    -- Finds a layer by what it was made from, and does not keep it alive.
    CREATE TABLE known_layers (
        key TEXT PRIMARY KEY,
        layer_id TEXT NOT NULL,
        stored_bytes INTEGER NOT NULL,
        remote INTEGER NOT NULL
    );
    CREATE INDEX known_layers_by_id ON known_layers (layer_id);
    -- What a snapshot that is whole in the snapshot store consists of there.
    CREATE TABLE stored_objects (
        snapshot_id TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        key TEXT NOT NULL,
        PRIMARY KEY (snapshot_id, key)
    ) WITHOUT ROWID;
    CREATE INDEX stored_objects_by_key ON stored_objects (key);
    -- The pins that this node may have put on objects there.
    CREATE TABLE pins (name TEXT PRIMARY KEY, key TEXT NOT NULL, doomed INTEGER NOT NULL) WITHOUT ROWID;
    CREATE INDEX pins_by_key ON pins (key);

    CREATE TABLE templates (
        name TEXT NOT NULL,
        tag TEXT NOT NULL,
        snapshot_id TEXT REFERENCES snapshots,
        source TEXT,  -- or else the image or stored snapshot to fetch, whose snapshot is only cached
        sandbox_id TEXT,
        recipe TEXT,
        build_id TEXT NOT NULL,
        created_at REAL NOT NULL,
        image TEXT,  -- the name that `source` was pulled by
        PRIMARY KEY (name, tag),
        CHECK ((snapshot_id IS NULL) != (source IS NULL))
    );
    CREATE INDEX templates_by_snapshot ON templates (snapshot_id);
    CREATE INDEX templates_by_build ON templates (build_id);
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        created_at REAL NOT NULL,
        snapshot_id TEXT,  -- what it made, which may be gone
        report TEXT NOT NULL
    );
    CREATE INDEX jobs_by_template ON jobs (template, created_at);
    CREATE INDEX jobs_by_age ON jobs (created_at);
    CREATE TABLE guest (digest TEXT NOT NULL, tools_layer_id TEXT NOT NULL, tools_bytes INTEGER NOT NULL);

    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        -- copied out of the record, to be indexed
        started_at REAL NOT NULL,
        snapshot_id TEXT NOT NULL REFERENCES snapshots,
        memory_snapshot_id TEXT REFERENCES snapshots
    );
    CREATE INDEX sandboxes_by_start ON sandboxes (started_at, id);
    CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot_id);
    CREATE INDEX sandboxes_by_memory_snapshot ON sandboxes (memory_snapshot_id);
    -- All that a list can be filtered by, in the list's order.
    CREATE TABLE sandbox_labels (
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        started_at REAL NOT NULL,
        id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        PRIMARY KEY (name, value, started_at, id)
    ) WITHOUT ROWID;
    CREATE INDEX labels_by_sandbox ON sandbox_labels (id);
    CREATE TABLE endings (id TEXT PRIMARY KEY, ended_at REAL NOT NULL, obituary TEXT NOT NULL);
    CREATE INDEX endings_by_age ON endings (ended_at, id);
    CREATE TABLE slots (number INTEGER PRIMARY KEY, sandbox_id TEXT NOT NULL, platform TEXT NOT NULL);
    """,
    f"""
    CREATE INDEX templates_by_age ON templates (sandbox_id IS NOT NULL, created_at, name || ':' || tag);
    CREATE INDEX templates_by_sandbox ON templates (sandbox_id) WHERE sandbox_id IS NOT NULL;
    CREATE INDEX templates_by_source ON templates (source);
    CREATE INDEX templates_not_pulled ON templates (name) WHERE image IS NULL;
    CREATE INDEX remote_layers ON known_layers (remote) WHERE remote;
    CREATE INDEX doomed_pins ON pins (doomed) WHERE doomed;
    ALTER TABLE sandboxes ADD COLUMN stopped AS ((record ->> 'paused' OR record ->> 'hibernated') IS TRUE);
    CREATE INDEX sandboxes_by_state ON sandboxes (stopped, snapshot_id);
    ALTER TABLE cached_snapshots ADD COLUMN spared INTEGER NOT NULL DEFAULT 0;  -- evicting it would have freed nothing
    CREATE INDEX cache_by_use ON cached_snapshots (spared, used_at, image_id IS NULL);

    -- 3: a template or a stopped sandbox needs it. 2: the cache has spared it. 1: it is cached. 0: none of those.
    CREATE VIEW claims AS SELECT id, CASE
        WHEN EXISTS (SELECT 1 FROM templates WHERE snapshot_id = snapshots.id) THEN 3
        WHEN EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = snapshots.id AND stopped = 1) THEN 3
        ELSE (SELECT coalesce(max(1 + spared), 0) FROM cached_snapshots WHERE snapshot_id = snapshots.id)
    END AS claim FROM snapshots;
    DROP INDEX snapshots_by_layer;
    ALTER TABLE snapshot_layers ADD COLUMN claim INTEGER NOT NULL DEFAULT 0;
    UPDATE snapshot_layers SET claim = claims.claim FROM claims WHERE id = snapshot_id;
    CREATE INDEX snapshots_by_layer ON snapshot_layers (layer_id, claim);
    {_on_change("claim", _RENEW_CLAIM, "snapshot_layers.snapshot_id", *_OWNERS)}

    -- The layers that count against the cache's limit, each with its highest claim; and those in no snapshot.
    CREATE TABLE counted_layers (id TEXT PRIMARY KEY, stored_bytes INTEGER, claim INTEGER) WITHOUT ROWID;
    INSERT INTO counted_layers SELECT layer_id, stored_bytes, max(claim) FROM snapshot_layers
        WHERE layer_id NOT IN (SELECT tools_layer_id FROM guest) GROUP BY layer_id HAVING max(claim) = 1;
    CREATE INDEX counted_layers_by_claim ON counted_layers (claim) WHERE claim = 2;
    CREATE TABLE loose_layers (id TEXT PRIMARY KEY) WITHOUT ROWID;
    {_on_change("layer", _RENEW_LAYER, "snapshot_layers.layer_id", "known_layers.layer_id", "guest.tools_layer_id")}
    CREATE TABLE cache AS SELECT coalesce(sum(stored_bytes), 0) AS bytes FROM counted_layers;
    CREATE TRIGGER grow AFTER INSERT ON counted_layers BEGIN UPDATE cache SET bytes = bytes + new.stored_bytes; END;
    CREATE TRIGGER shrink AFTER DELETE ON counted_layers BEGIN UPDATE cache SET bytes = bytes - old.stored_bytes; END;

    CREATE VIEW unreferenced_snapshots_view AS SELECT id FROM claims WHERE claim = 0
        AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = claims.id OR memory_snapshot_id = claims.id);
    {_materialized("unreferenced_snapshots", "snapshots.id", "sandboxes.memory_snapshot_id", *_OWNERS)}
    CREATE VIEW unsent_snapshots_view AS SELECT id FROM snapshots WHERE (
        EXISTS (SELECT 1 FROM templates WHERE snapshot_id = snapshots.id AND recipe IS NULL)
        OR EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = snapshots.id AND stopped = 1 AND record ->> 'paused')
    ) AND id NOT IN (SELECT snapshot_id FROM stored_objects);
    {_materialized("unsent_snapshots", "templates.snapshot_id", "sandboxes.snapshot_id", "stored_objects.snapshot_id")}
    CREATE VIEW unused_objects_view AS SELECT key AS id FROM pins
        WHERE NOT doomed AND key NOT IN (SELECT key FROM stored_objects) AND key NOT IN (SELECT key FROM known_layers);
    {_materialized("unused_objects", "pins.key", "stored_objects.key", "known_layers.key")}
    CREATE VIEW unused_jobs_view AS SELECT id, created_at FROM jobs WHERE id NOT IN (SELECT build_id FROM templates);
    {_materialized("unused_jobs", "jobs.id", "templates.build_id")}
    """,
    """
    -- Of the stored bytes. NULL in rows that are older than these columns.
    ALTER TABLE snapshots ADD COLUMN manifest_crc32 INTEGER;
    ALTER TABLE snapshots ADD COLUMN state_crc32 INTEGER;
    """,
    """
    -- The metadata that its sandbox had, for each snapshot that was taken on this node.
    CREATE TABLE snapshot_metadata (
        build_id TEXT NOT NULL,
        key TEXT NOT NULL,
        value TEXT NOT NULL,
        snapshot_id TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        PRIMARY KEY (build_id, key)
    ) WITHOUT ROWID;
    CREATE INDEX metadata_by_pair ON snapshot_metadata (key, value);
    CREATE INDEX metadata_by_snapshot ON snapshot_metadata (snapshot_id);
    """,
    """
    -- A name is ~TEAM~NAME, here and in `jobs`, unless it is the default team's.
    ALTER TABLE templates ADD COLUMN public INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE templates ADD COLUMN team
        AS (iif(name GLOB '~*', substr(name, 2, instr(substr(name, 2), '~') - 1), 'default'));
    CREATE INDEX templates_by_team ON templates (team, sandbox_id IS NOT NULL, created_at, name || ':' || tag);
    CREATE INDEX public_templates_by_age ON templates (created_at) WHERE public OR recipe IS NOT NULL;
    CREATE INDEX public_templates_by_name ON templates (name, tag) WHERE public OR recipe IS NOT NULL;
    """,
    f"""
    -- What plugins keep alive, such as the disks of volumes.
    CREATE TABLE kept_snapshots (
        key TEXT PRIMARY KEY,
        snapshot_id TEXT NOT NULL REFERENCES snapshots,
        team TEXT NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX kept_by_team ON kept_snapshots (team);
    CREATE INDEX kept_by_snapshot ON kept_snapshots (snapshot_id);
    DROP VIEW claims;
    CREATE VIEW claims AS SELECT id, CASE
        WHEN EXISTS (SELECT 1 FROM templates WHERE snapshot_id = snapshots.id) THEN 3
        WHEN EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = snapshots.id AND stopped = 1) THEN 3
        WHEN EXISTS (SELECT 1 FROM kept_snapshots WHERE snapshot_id = snapshots.id) THEN 3
        ELSE (SELECT coalesce(max(1 + spared), 0) FROM cached_snapshots WHERE snapshot_id = snapshots.id)
    END AS claim FROM snapshots;
    DROP VIEW unsent_snapshots_view;
    CREATE VIEW unsent_snapshots_view AS SELECT id FROM snapshots WHERE (
        EXISTS (SELECT 1 FROM templates WHERE snapshot_id = snapshots.id AND recipe IS NULL)
        OR EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = snapshots.id AND stopped = 1 AND record ->> 'paused')
        OR EXISTS (SELECT 1 FROM kept_snapshots WHERE snapshot_id = snapshots.id)
    ) AND id NOT IN (SELECT snapshot_id FROM stored_objects);
    {_on_change("claim", _RENEW_CLAIM, "kept_snapshots.snapshot_id")}
    {_renewing("unreferenced_snapshots", "kept_snapshots.snapshot_id")}
    {_renewing("unsent_snapshots", "kept_snapshots.snapshot_id")}
    """,
)
"""Script N takes the schema from version N to N + 1. Add to the end; never edit a released one, or what it uses."""
