"""What the core does for a cluster provider: ownership, placement, and snapshots in the snapshot store."""
