"""Builds the guest's kernel and tools, and the `base` template, from Debian's packages."""
