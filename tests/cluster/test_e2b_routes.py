"""The routes of E2B's CLI and dashboard work through any node."""

from e2b import Template

from agentenv_plugins.cluster.placement import preferred_node
from tests.cluster.clients import create_on
from tests.scenarios.shell import at_once


def test_lists_metrics_logs_and_refreshes_reach_the_other_nodes(nodes):
    a, b, c = nodes
    ids = [each.sandbox_id for each in at_once(create_on, (a, b))]
    assert {each["sandboxID"] for each in c.api("GET", "/sandboxes").json()} == set(ids)
    assert list(a.api("GET", f"/sandboxes/metrics?sandbox_ids={','.join(ids)},{'0' * 20}").json()["sandboxes"]) == ids
    assert c.api("POST", f"/sandboxes/{ids[0]}/refreshes").status_code == 204
    assert len(c.api("GET", f"/v2/sandboxes/{ids[1]}/logs?search=sandbox is running").json()["logs"]) == 1


def test_a_template_has_the_builds_of_another_node(nodes):
    other = next(node for node in nodes if node is not preferred_node("built", nodes))
    options = {"cpu_count": 1, "memory_mb": other.memory_mib, **other.sdk_options()}
    build_id = Template.build(Template().from_template("base").set_envs({"A": "b"}), "built", **options).build_id
    assert [each["buildID"] for each in other.api("GET", "/templates/built").json()["builds"]] == [build_id]
    assert other.api("GET", f"/templates/built/builds/{build_id}/logs").json()["logs"]
    assert [each["templateID"] for each in other.api("GET", "/templates").json()] == ["built", "base"]
    assert [other.api("GET", f"/templates/{name}").status_code for name in ("base", "absent")] == [200, 404]
