"""Sandboxes: their lifecycle, records, timeouts and idle policy."""
