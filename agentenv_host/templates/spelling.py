"""Finds the template or snapshot that a mistyped name was meant for, by look-ups in the index alone."""

import difflib
import json
import string
from sqlite3 import Connection

from agentenv_host.plugin.callers import DEFAULT_TEAM, scoped
from agentenv_host.plugin.templates import DEFAULT_TAG, split_reference

MAX_CHARACTERS = 128
"""A longer reference gets no suggestion, since the work grows with the square of its length."""
NEIGHBOURS = 8
MIN_LIKENESS = 0.7
_ALPHABET = string.ascii_lowercase + string.digits + "._-/"


def nearest_reference(db: Connection, reference: str, team: str = DEFAULT_TEAM) -> str | None:
    """If a name of that team is near enough, then with the nearest of its tags."""
    wanted_name, wanted_tag = split_reference(reference)
    prefix = scoped("", team)
    if len(reference) > MAX_CHARACTERS or not (name := _nearest(db, "name", wanted_name, MIN_LIKENESS, prefix)):
        return None
    tag = _nearest(db, "tag", wanted_tag, 0, "", of_name=prefix + name)
    return name if tag == DEFAULT_TAG else f"{name}:{tag}"


def _nearest(
    db: Connection, column: str, word: str, min_likeness: float, prefix: str, of_name: str | None = None
) -> str | None:
    """The candidates are one edit away, or sort beside `word` and so start as it does. All have `prefix`."""
    rows = f"SELECT {column} FROM templates WHERE {'name = :name AND' if of_name else ''} {column}"
    query = f"""
        SELECT value FROM json_each(:edits) WHERE EXISTS ({rows} = value)
        UNION SELECT * FROM ({rows} < :word AND {column} >= :prefix ORDER BY {column} DESC LIMIT {NEIGHBOURS})
        UNION SELECT * FROM ({rows} >= :word AND {column} < :prefix || '~' ORDER BY {column} LIMIT {NEIGHBOURS})
    """
    word = word.replace("~", "")  # with which it could spell another team's prefix
    edits = json.dumps([prefix + edit for edit in _edits(word)])
    found = db.execute(query, {"name": of_name, "prefix": prefix, "word": prefix + word, "edits": edits})
    candidates = [each.removeprefix(prefix) for (each,) in found]
    return next(iter(difflib.get_close_matches(word, candidates, 1, min_likeness)), None)


def _edits(word: str) -> list[str]:
    """With a character dropped, swapped with the next, replaced or inserted."""
    edits = []
    for at in range(len(word) + 1):
        start, rest = word[:at], word[at:]
        edits += [start + rest[1:], start + rest[:2][::-1] + rest[2:]]
        edits += [start + character + end for character in _ALPHABET for end in (rest[1:], rest)]
    return edits
