from agentenv_plugins.cli.tree import descents, drawn


def sandbox(number, template="base", parent=None):
    fields = {"templateID": template, "parentID": parent, "state": "running", "hibernated": False}
    return {"sandboxID": f"s{number}", "startedAt": f"{2000 + number}-01-01T00:00:00Z", **fields}


def test_a_snapshot_that_took_the_name_of_its_own_origin_makes_no_loop():
    snapshot = {"snapshotID": "best:default", "sandboxID": "s1", "createdAt": "2002-01-01T00:00:00.5Z"}
    found = descents([sandbox(3, "best"), sandbox(1, "best"), sandbox(4, parent="s1")], [snapshot])
    assert list(drawn(found)) == [
        "best  (template)",
        "└─ s1  (running)",
        "   ├─ best  (snapshot)",
        "   │  └─ s3  (running)",
        "   └─ s4  (running)",
    ]


def test_a_lineage_may_be_deeper_than_pythons_stack():
    assert len(list(drawn(descents([sandbox(n, parent=f"s{n - 1}") for n in range(1500)], [])))) == 1501
