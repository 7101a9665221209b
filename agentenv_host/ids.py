"""The ids of sandboxes and snapshots, and access tokens."""

import secrets

_ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789"


def new_id() -> str:
    """Lower-case and without hyphens, since E2B's host names are `<port>-<id>`. About 103 bits."""
    return "".join(secrets.choice(_ALPHABET) for _ in range(20))


def new_token() -> str:
    return secrets.token_hex(32)
