"""The snapshot, which templates, pauses, forks and rollbacks all are: its catalog and its upkeep."""
