"""All that a plugin may import: hook specs, provider protocols and the records they exchange."""

API_VERSION = 2
"""Rises with each release that adds to this package. None changes or removes anything, or adds an abstract method.

A plugin names the oldest that it works with in its own `AGENTENV_API`.
"""
