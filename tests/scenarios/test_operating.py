"""Draining, reloading and measuring a running agent."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.hosts.census import running_vms
from tests.hosts.disk import refusing_new_layers
from tests.hosts.host import API_KEY

pytestmark = pytest.mark.portable


def test_drain_pauses_all_and_admits_nothing_until_it_is_undone(host, sandbox, keeper):
    keeper.grow(256, 256)
    waking = host.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    asleep = host.create(metadata={"agentenv.hibernateAfterSeconds": "1"})
    host.wait(lambda: host.node()["sandboxHibernatedCount"])
    try:
        assert host.agentenv("drain") == "The host is drained. Paused sandboxes: 3.\n"
        assert host.spares() == (0, 0, 0)
        assert running_vms(host) == 0
        host.restart_agent()
        assert host.node()["status"] == "draining"
        assert "it has been drained" in host.refusal("create")
        assert "it has been drained" in host.refusal("exec", waking.sandbox_id, "true")
        assert host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/resume").status_code == 429
    finally:
        host.agentenv("drain", "--undo")
    assert host.states() == {each.sandbox_id: "paused" for each in (sandbox, waking, asleep)}
    sandbox.connect()
    keeper.verify()


def test_a_drain_that_cannot_pause_says_so_and_loses_nothing(host, sandbox, keeper):
    try:
        with refusing_new_layers(host):
            assert f"1 of 1 sandboxes are not drained; {sandbox.sandbox_id} runs on" in host.refusal("drain")
    finally:
        host.agentenv("drain", "--undo")
    keeper.verify()


def test_a_reload_applies_what_it_can_and_names_the_rest(host):
    def status_with(key):
        return host.api("GET", "/nodes", headers={"X-API-Key": key}).status_code

    try:
        said = host.reload(agent={"api_key": "new"}, sandboxes={"parallel_starts": 99}, qemu={"accelerator": "kvm"})
        assert "a restart is needed for the change to sandboxes.parallel_starts, qemu.accelerator" in said
        assert (status_with("new"), status_with(API_KEY)) == (200, 401)
        assert "did you mean max_vms?" in host.reload(capacity={"max_vm": 1})
        assert status_with("new") == 200
    finally:
        host.reload()


def test_metrics_time_each_phase_of_each_operation(host):
    def scrape():
        reply = host.api("GET", "/metrics", headers={"Authorization": f"Bearer {API_KEY}"})
        families = text_string_to_metric_families(reply.raise_for_status().text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    def growth(name, *labels):
        return after[name, *sorted(labels)] - before.get((name, *sorted(labels)), 0)

    before, sandbox = scrape(), host.create()
    sandbox.pause()
    host.empty_pool()
    host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/resume").raise_for_status()
    host.spares()
    sandbox.fork()[0].kill()
    after = scrape()

    in_a_spare = ["admission", "slot", "disks", "vmm", "greeting", "record"]
    start = [*in_a_spare, "network", "egress"]
    capture = ["turn", "flush", "save", "switch", "memory", "seal", "record"]
    for operation, phases in {
        "create": ["template", *start],
        "pause": [*capture, "teardown"],
        "resume": start,
        "fork": {*capture, *in_a_spare},
        "kill": ["record", "teardown"],
    }.items():
        assert growth("agentenv_operation_seconds_count", operation, "ok") == 1
        parts = [growth("agentenv_phase_seconds_sum", operation, phase) for phase in phases]
        assert 0 < min(parts) <= sum(parts) <= growth("agentenv_operation_seconds_sum", operation, "ok")
    assert (after["agentenv_sandboxes", "running"], growth("agentenv_endings_total", "killed")) == (1, 1)
    assert httpx.get(f"{host.url}/metrics", trust_env=False).status_code == 401


@pytest.mark.full
def test_a_reload_takes_up_a_renewed_certificate_and_not_half_of_one(host, tmp_path):
    def issue(name, key="key.pem"):
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
        host.run(*request, "-out", tmp_path / "certificate.pem", "-keyout", tmp_path / key)

    def served():
        return host.sh("openssl s_client -connect 127.0.0.1:443 </dev/null | openssl x509 -noout -subject").split()[-1]

    files = {name: str(tmp_path / f"{name}.pem") for name in ("certificate", "key")}
    agent = {"tls": {"listen": "127.0.0.1:443", **files}}
    issue("old")
    with host.configured(agent=agent):
        issue("half", key="elsewhere.pem")
        assert "stay as they were" in host.reload(agent=agent)
        assert served().endswith("old")
        issue("new")
        host.reload(agent=agent)
        assert served().endswith("new")
