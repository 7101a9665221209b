"""Reads a guest's disk: its files, and how they differ from another disk's. All but `client` runs confined."""
