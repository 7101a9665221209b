"""Puts pulled templates on record without pulling any. Runs on a host whose agent is stopped, or is imported."""

import hashlib
import json
import sqlite3
import sys
import uuid
from contextlib import closing
from pathlib import Path

REPOSITORY = "registry.invalid/tasks"
RUNTIMES = 20
LAYER_BYTES = 512 << 10
PAST = 1.7e9


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def _layer(text):
    return {"id": str(uuid.UUID(_digest(text)[:32])), "stored_bytes": LAYER_BYTES, "remote": False}


def add_pulled(db, numbers, base):
    """Each is a tag of one repository, and is the manifest `base` under a shared layer and one of its own.

    Lower numbers were used longer ago. Returns the ids of the layers. It fits every version of the schema.
    """

    def insert(table, columns, *values):
        db.execute(f"INSERT OR IGNORE INTO {table} ({columns}) VALUES ({', '.join('?' * len(values))})", values)

    layer_ids = set()
    for number in numbers:
        tag, at, snapshot_id = f"task-{number}", PAST + number, _digest(f"snapshot {number}")[:20]
        source, job_id = f"{REPOSITORY}@sha256:{_digest(tag)}", str(uuid.UUID(_digest(f"job {number}")[:32]))
        added = [_layer(f"runtime {number % RUNTIMES}"), _layer(tag)]
        manifest = base | {"image": base["image"] + added, "source": source}
        insert("snapshots", "id, manifest, depth", snapshot_id, json.dumps(manifest), 0)
        for layer in manifest["image"]:
            insert("snapshot_layers", "snapshot_id, layer_id, stored_bytes, remote", snapshot_id, *layer.values())
        for layer in added:
            key = f"tar {base['image'][-1]['id']} sha256:{_digest(layer['id'])}"
            insert("known_layers", "key, layer_id, stored_bytes, remote", key, *layer.values())
            layer_ids.add(layer["id"])
        insert("cached_snapshots", "key, snapshot_id, used_at", source, snapshot_id, at)
        template = REPOSITORY, tag, source, job_id, at, f"{REPOSITORY}:{tag}"
        insert("templates", "name, tag, source, build_id, created_at, image", *template)
        said = [f"Pulling {REPOSITORY}:{tag}", *(f"Layer {layer['id']}" for layer in added), f"It is {source}"]
        entries = [{"at": at, "level": "info", "message": message} for message in said]
        report = {"id": job_id, "template": REPOSITORY, "created_at": at, "status": "ready", "entries": entries}
        job = job_id, REPOSITORY, at, snapshot_id, json.dumps(report)
        insert("jobs", "id, template, created_at, snapshot_id, report", *job)
    return layer_ids


def main(home, start, stop):
    """On top of the template `base`. The layers' files are empty."""
    with closing(sqlite3.connect(home / "state.db")) as db, db:
        db.execute("PRAGMA cache_size = -200000")
        db.execute("PRAGMA temp_store = MEMORY")
        query = "SELECT manifest FROM templates JOIN snapshots ON id = snapshot_id WHERE name = 'base'"
        for layer_id in add_pulled(db, range(start, stop), json.loads(db.execute(query).fetchone()[0])):
            (home / f"layers/{layer_id}.lsmt").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
