"""Named services, secrets, egress proxies and the record of connections. Every address here is a test host's."""

import json
import uuid
from hashlib import sha256

import pytest
from e2b import Secret

from tests.hosts.gateway import OPERATORS_KEY, PORT, SERVICE, SITE, restarted_with, servers_of
from tests.hosts.internet import FIRST, HOST, PRIVATE, SECOND, THIRD, internet_around
from tests.hosts.internet import PORT as ECHO_PORT
from tests.hosts.memory import MIB, Memory
from tests.scenarios.shell import run
from tests.scenarios.test_network import only, reached
from tests.scenarios.test_privileges import privileges_of


@pytest.fixture(scope="module")
def servers(host, baseline):
    with servers_of(host) as servers, restarted_with(host, gateway=servers.settings):
        yield servers


@pytest.fixture
def internet(host, servers):
    with internet_around(host) as internet, servers.in_the_world(internet):
        yield internet


def digest(text):
    return sha256(text.encode()).hexdigest()


def ask(sandbox, address=SERVICE, *lines):
    """The headers that the server got, or None if the guest could not connect. curl takes longer to start."""
    request = "".join(rf"{line}\r\n" for line in ("GET /headers HTTP/1.1", "Host: x", "Connection: close", *lines, ""))
    reply = run(sandbox, f"(exec 3<>/dev/tcp/{address.replace(':', '/')} && printf '{request}' >&3 && cat <&3); true")
    return json.loads(reply[reply.index("[") : reply.rindex("]") + 1]) if reply else None


def identity(sandbox, *lines):
    return [value for name, value in ask(sandbox, SERVICE, *lines) if "sandbox" in name]


def record(host, sandbox):
    found = host.api("GET", f"/sandboxes/{sandbox.sandbox_id}/connections").raise_for_status().json()["destinations"]
    return {(each["allowed"], each["name"] or each["address"], each["port"]) for each in found}


def test_a_service_opens_to_the_sandboxes_that_name_it_and_knows_each_of_them(host, servers):
    parent = host.create(network=only("inference.internal"))
    assert ["authorization", digest(OPERATORS_KEY)] in ask(parent, SERVICE, "Authorization: mine")
    assert identity(parent, "Agentenv-Sandbox-Id: other", "agentenv_sandbox_id: other") == [parent.sandbox_id]
    address = run(parent, "getent hosts inference.internal").split()[0]
    closed = f"judge.internal:{PORT}", "inference.internal:22", f"169.254.0.1:{PORT}", "169.254.0.1:1023"
    assert [ask(parent, each) for each in closed] == [None] * len(closed)
    expected = {(True, "inference.internal", PORT), (False, "judge.internal", None), (False, "inference.internal", 22)}
    host.wait(lambda: record(host, parent) == expected)

    (child,) = parent.fork(timeout=3600)
    assert record(host, child) == set()
    assert identity(child) == [child.sandbox_id]
    child.update_network({})
    assert ask(child, f"{address}:{PORT}") is None
    child.kill()

    parent.pause()
    host.spares()
    successor = host.create(network=only("*.internal"))  # in a slot that one of those had
    assert ask(successor, f"{address}:{PORT}") is None
    host.wait(lambda: record(host, successor) == {(False, address, PORT)})
    assert identity(parent.connect()) == [parent.sandbox_id]
    assert record(host, parent) == expected
    assert privileges_of(host, host.pid_of(f"agentenv-gateway-{host.runtime.name}")) == (True, {"DAC_READ_SEARCH"})


@pytest.mark.full
def test_a_rollback_to_anothers_snapshot_keeps_the_sandboxs_own_identity(host, servers):
    first, second = (host.create(network=only("inference.internal")) for _ in range(2))
    assert identity(first) == [first.sandbox_id]
    body = {"snapshotID": first.create_snapshot().snapshot_id}
    host.api("POST", f"/sandboxes/{second.sandbox_id}/rollback", body).raise_for_status()
    assert identity(second) == [second.sandbox_id]


@pytest.mark.full_in_lab
def test_a_stream_goes_on_while_the_agent_is_killed_and_the_daemons_come_back(host, servers):
    sandbox = host.create(network=only("inference.internal"))
    script = f'curl -sN {SERVICE}/gated?until=first >out; curl -s "{SERVICE}/note?text=$(tail -1 out)"; '
    run(sandbox, f"({script} curl -sN {SERVICE}/gated?until=second >>out; touch done) >/dev/null 2>&1 &")
    host.wait(lambda: "first" in servers.seen("waiting"), 60)
    host.stop_agent(crash=True)
    try:
        servers.open_gate("first")
        host.wait(lambda: "second" in servers.seen("waiting"), 60)
    finally:
        host.start_agent()
    servers.open_gate("second")
    assert run(sandbox, "until [ -e done ]; do sleep 0.1; done; cat out") == "before\nafter\n" * 2
    assert servers.seen("note") == [f"after {sandbox.sandbox_id}"]

    for daemon in ("gateway", "netd"):
        host.sh('kill -9 "$1"', host.pid_of(f"agentenv-{daemon}-{host.runtime.name}"))
        assert ["agentenv-sandbox-id", sandbox.sandbox_id] in host.wait(lambda: ask(sandbox), 60)
    sandbox.update_network(only("judge.internal"))
    assert (ask(sandbox), bool(ask(sandbox, f"judge.internal:{PORT}"))) == (None, True)


@pytest.mark.full_in_lab
def test_a_guest_that_waits_for_a_reply_gives_its_memory_back_and_still_gets_the_reply(host, servers, amount):
    mib = amount(100, 200, lab=(None, 60))
    host.reload(gateway=servers.settings, balloon={"idle_s": 2})
    sandbox = host.create(network=only("inference.internal"), metadata={"agentenv.hibernateAfterSeconds": "3"})
    # It is no command of envd's, so only its connection keeps it from being hibernated.
    work = f"dd if=/dev/zero of=file bs=1M count={mib}; curl -sN {SERVICE}/gated?until=answer >out; touch done"
    before = Memory.of(host).in_vmms("guest")
    run(sandbox, f"({work}) >/dev/null 2>&1 &")
    host.wait(lambda: "answer" in servers.seen("waiting"), 120)
    assert Memory.of(host).in_vmms("guest") - before > 0.9 * mib * MIB
    host.wait(lambda: Memory.of(host).in_vmms("guest") - before < 0.3 * mib * MIB, 180)
    assert not host.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["hibernated"]
    servers.open_gate("answer")
    assert run(sandbox, "until [ -e done ]; do sleep 0.1; done; cat out") == "before\nafter\n"
    host.reload(gateway=servers.settings)


def credentials(sandbox, *options):
    headers = json.loads(run(sandbox, f"curl -sS https://{SITE}/headers {' '.join(options)}"))
    return [value for name, value in headers if name == "authorization"]


def ruled(placeholder):
    return {"rules": {SITE: [{"transform": {"headers": {"Authorization": f"Bearer {placeholder}"}}}]}}


def test_a_secret_reaches_its_site_and_is_found_nowhere_else(host, internet, servers):
    first, second, on_disk, in_memory = (uuid.uuid4().hex for _ in range(4))
    Secret.create("Token", first, **host.sdk_options())
    sandbox = host.create(network=only(SITE) | ruled(Secret.fill("token")))
    assert sandbox.get_info().network["rules"] == ruled(Secret.fill("token"))["rules"]
    assert credentials(sandbox, "-H 'authorization: mine'") == [digest(f"Bearer {first}")]
    assert credentials(sandbox, "-H 'Host: second.test'") == []
    Secret.update("token", second, **host.sdk_options())
    assert credentials(sandbox) == [digest(f"Bearer {second}")]
    assert run(sandbox, 'grep -c -f <(sed -n 2p "$NODE_EXTRA_CA_CERTS") "$REQUESTS_CA_BUNDLE"') == "1\n"

    run(sandbox, f"echo {on_disk} >file; sync; echo {in_memory} >/dev/shm/file")
    sandbox.pause()
    search = 'home=$1 runtime=$2; shift 2; grep -rhoaF -D skip "${@/#/-e}" "$home" "$runtime"/{gateway,netd} | sort -u'
    assert set(host.sh(search, host.home, host.runtime, first, second, on_disk, in_memory).split()) == {
        on_disk,
        in_memory,
    }
    logs = host.whole_log() if hasattr(host, "whole_log") else ""
    logs += host.run("journalctl", "--no-pager", "--output=cat", "--unit=agentenv-*") if host.production else ""
    assert (sandbox.sandbox_id in logs, first in logs, second in logs) == (True, False, False)


@pytest.mark.full_in_lab
def test_an_egress_proxy_carries_all_tcp_that_is_allowed_and_nothing_else(host, internet, servers):
    proxy = {"address": f"{THIRD}:1080", "username": "me", "password": "hush"}
    sandbox = host.create(network=only(SITE, SECOND, HOST, PRIVATE) | {"egress_proxy": proxy})
    assert sandbox.get_info().network["egress_proxy"] == {"address": proxy["address"], "username": "me"}
    assert reached(sandbox, SITE, SECOND, THIRD, HOST, PRIVATE) == [SITE, SECOND]
    assert servers.seen("socks") == [f"me {digest('hush')} {each}:{ECHO_PORT}" for each in (SITE, SECOND)]
    assert set(internet.seen("connection")) == {"127.0.0.1"}
    outcomes = (True, SITE), (True, SECOND), (False, THIRD), (False, HOST), (False, PRIVATE)
    host.wait(lambda: record(host, sandbox) == {(*each, ECHO_PORT) for each in outcomes})

    # A running guest is given rules, and they hold through a proxy that speaks TLS.
    secret = Secret.create("token", "value", **host.sdk_options())
    proxy |= {"address": f"{THIRD}:1443", "tls": {"server_name": SITE, "ca_cert": servers.authority}}
    sandbox.update_network(only(SITE) | ruled(Secret.fill(secret.name)) | {"egress_proxy": proxy})
    assert credentials(sandbox) == [digest("Bearer value")]
    assert servers.seen("socks")[-1].endswith(f" {SITE}:443")

    sandbox.update_network({"egress_proxy": {"address": f"{THIRD}:1"}})
    assert reached(sandbox, FIRST) == []
    sandbox.update_network(only(SITE) | {"dns_servers": [SECOND]})
    assert reached(sandbox, SITE, SECOND, THIRD) == [SITE, SECOND]
    assert internet.seen("connection")[-2:] == [FIRST, SECOND]
