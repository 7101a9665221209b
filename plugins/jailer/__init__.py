"""Confines each VMM to a private root on the runtime tmpfs, under a user id of its own."""
