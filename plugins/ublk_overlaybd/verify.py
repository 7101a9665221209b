"""Checks all the layers and snapshots of a home. It changes nothing, and works whether or not an agent runs."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from agentenv_host.plugin.errors import DamagedError, HostError, host_failure
from agentenv_host.plugin.manifest import Manifest
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore

_LAYERS = "SELECT layer_id FROM snapshot_layers UNION SELECT tools_layer_id FROM guest"
_WITH_LAYER = "SELECT snapshot_id FROM snapshot_layers WHERE layer_id = ?1"
_USERS = """
    WITH hit AS ({snapshots}), cached AS (SELECT * FROM cached_snapshots WHERE snapshot_id IN hit)
    SELECT iif(sandbox_id IS NULL, 'template', 'snapshot'), name || ':' || tag FROM templates
        WHERE snapshot_id IN hit OR snapshot_id IN (SELECT image_id FROM cached) OR source IN (
            SELECT key FROM cached_snapshots WHERE snapshot_id IN hit OR snapshot_id IN (SELECT image_id FROM cached)
        )
    UNION SELECT iif(iif(json_valid(record), record ->> 'paused', 0), 'paused sandbox', 'sandbox'), id FROM sandboxes
        WHERE snapshot_id IN hit OR memory_snapshot_id IN hit
    UNION SELECT 'cache', iif(key GLOB 'guest *', 'the shared guest', iif(image_id IS NULL, key, 'a capture'))
        FROM cached
    UNION SELECT 'guest', 'the tools drive' FROM guest WHERE tools_layer_id = ?1
"""
_KEEPERS = "SELECT key FROM kept_snapshots WHERE snapshot_id IN ({snapshots})"


@dataclass(frozen=True)
class User:
    kind: str
    name: str


@dataclass(frozen=True)
class Finding:
    problem: str
    affects: list[User]


@dataclass
class Report:
    layers: int = 0
    layers_without_checksums: int = 0
    snapshots: int = 0
    snapshots_without_checksums: int = 0
    damaged: list[Finding] = field(default_factory=list)


def verify_home(home: Path) -> Report:
    path, report = home / "state.db", Report()
    with host_failure(f"check {home}"):
        path.stat()
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
                if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                    report.damaged.append(Finding(f"{path} is damaged: {verdict}", []))
                report.damaged += _check_snapshots(db, report)
                report.damaged += _check_layers(db, LayerStore(home / "layers", home / "layers"), report)
        except sqlite3.Error as error:
            raise HostError(f"cannot read {path}: {error}") from error
    return report


def _check_snapshots(db: sqlite3.Connection, report: Report) -> Iterator[Finding]:
    has_columns = db.execute("SELECT 1 FROM pragma_table_info('snapshots') WHERE name = 'state_crc32'").fetchone()
    checksums = "manifest_crc32, state_crc32" if has_columns else "NULL, NULL"
    query = f"SELECT id, CAST(manifest AS BLOB), CAST(vmm_state AS BLOB), {checksums} FROM snapshots"
    for snapshot_id, manifest, state, manifest_crc32, state_crc32 in db.execute(query):
        report.snapshots += 1
        report.snapshots_without_checksums += None in (manifest_crc32, state_crc32)
        soundness = {
            "manifest": _parses(manifest) if manifest_crc32 is None else manifest_crc32 == zlib.crc32(manifest or b""),
            "VMM state": state_crc32 in (None, zlib.crc32(state or b"")),
        }
        for what in (what for what, is_sound in soundness.items() if not is_sound):
            yield Finding(f"the {what} of snapshot {snapshot_id} is damaged", _users(db, "SELECT ?1", snapshot_id))


def _parses(manifest: bytes) -> bool:
    try:
        return bool(Manifest.model_validate_json(manifest))
    except ValueError:
        return False


def _check_layers(db: sqlite3.Connection, store: LayerStore, report: Report) -> Iterator[Finding]:
    for (layer_id,) in db.execute(_LAYERS).fetchall():
        report.layers += 1
        try:
            report.layers_without_checksums += not store.check(layer_id, data=True)
        except DamagedError as error:
            if users := _users(db, _WITH_LAYER, layer_id):  # or it is garbage, and may just have been collected
                yield Finding(error.message, users)


def _users(db: sqlite3.Connection, snapshots: str, of_id: str) -> list[User]:
    rows = db.execute(_USERS.format(snapshots=snapshots), (of_id,)).fetchall()
    if db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'kept_snapshots'").fetchone():
        rows += sorted(
            {tuple(key.split()[:2]) for (key,) in db.execute(_KEEPERS.format(snapshots=snapshots), (of_id,))}
        )
    return [User(*row) for row in rows]
