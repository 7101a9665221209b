"""The catalog of snapshots: leases, cache eviction, garbage collection and compaction."""
