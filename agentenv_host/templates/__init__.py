"""Templates: the guest files, root images, and the warm snapshots that sandboxes start from."""
