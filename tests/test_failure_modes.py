"""docs/failure_modes.md backs each failure with tests that exist, or with a fact of the design."""

import re
from pathlib import Path

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs/failure_modes.md").read_text()


def rows():
    """Of every table, without its heading and the rule under that."""
    tables = re.findall(r"(?m)(?:^\|.*\n)+", PAGE)
    return [line.strip("| ").split(" | ") for table in tables for line in table.splitlines()[2:]]


def exists(reference):
    path, _, name = reference.partition("::")
    return (TESTS / path).is_file() and re.search(rf"(?m)^(async )?def {re.escape(name)}\(", (TESTS / path).read_text())


def test_every_test_that_it_names_exists():
    references = re.findall(r"[^\s`]*::[^\s`]*", PAGE)
    assert references
    assert [reference for reference in references if not exists(reference)] == []


def test_every_failure_has_a_test_or_is_ruled_out():
    assert rows()
    assert [failure for failure, guard in rows() if not re.match(r"`\S+::test_\w+`|By design: ", guard)] == []
