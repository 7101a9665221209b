"""Snapshots in the snapshot store: sending them, taking them in, and collecting what no node needs."""
