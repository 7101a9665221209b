"""Template names, and the way from a name to the snapshot that a VM starts from."""
