"""The daemon inside every guest: it runs commands and moves files for the E2B SDKs.

It is PID 1 and uses the standard library alone. `routes` lists what it serves and to whom.
"""
