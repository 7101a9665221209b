"""The ids of sandboxes and snapshots, the times that order them, and access tokens."""

import secrets
import time

_ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789"
_PLACES = [len(_ALPHABET) ** power for power in range(20)]


def new_id() -> str:
    """Lower-case and without hyphens, since E2B's host names are `<port>-<id>`. About 103 bits."""
    number = int(new_token(), 16)
    return "".join([_ALPHABET[number // place % len(_ALPHABET)] for place in _PLACES])


def new_token() -> str:
    return secrets.token_hex(32)


def now() -> float:
    """To the microsecond, as clients see it, so that a time taken from a reply can mark a place in a list."""
    return round(time.time(), 6)
