"""A rollout's changes and its grader, through any node and after it has moved."""

import pytest

from tests.cluster.clients import create_on, pause_and_store, resume_on, through
from tests.scenarios.test_changes import changes, root
from tests.scenarios.test_grading import grade


@pytest.mark.full
def test_a_rollout_that_has_moved_is_listed_and_graded_through_a_third_node(nodes):
    a, b, c = nodes
    prepared = create_on(a)
    root(prepared, "mkdir /app /tests; echo old | tee /app/code /tests/test")
    prepared.create_snapshot("task")
    (rollout,) = create_on(b, "task").fork(count=1, timeout=3600)
    root(rollout, "echo new | tee /app/code /tests/test")
    pause_and_store(a, rollout)
    expected = {"/app/code": "modified", "/tests/test": "modified"}
    assert changes(a, rollout) == expected

    assert resume_on(c, rollout).json()["clientID"] == c.id
    assert changes(a, rollout) == changes(b, rollout, since="task") == expected
    assert root(through(b, grade(a, rollout, paths=["/app"])), "cat /app/code /tests/test") == "new\nold\n"
    assert a.api("GET", f"/sandboxes/{rollout.sandbox_id}/disk/file?path=/app/code").content == b"new\n"
    assert b.api("GET", "/snapshots/task/disk/file?path=/app/code").content == b"old\n"
