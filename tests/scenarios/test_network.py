"""Where a guest can connect. Every address here is held by a test host, so each denial is the firewall's."""

import pytest

from tests.hosts.internet import (
    FIRST,
    HOST,
    HOST_ON_LAN,
    LINK_LOCAL,
    NAMES,
    OPENED_PRIVATE,
    PORT,
    PRIVATE,
    SECOND,
    THIRD,
    internet_around,
)
from tests.scenarios.shell import run

EVERYWHERE = "0.0.0.0/0"
PUBLIC = (FIRST, SECOND, THIRD)


@pytest.fixture
def internet(host):
    with internet_around(host) as internet:
        yield internet


def probe(targets):
    """Prints each target that answers, and the address that it saw the connection come from."""
    return f"for t in {' '.join(targets)}; do read -r peer </dev/tcp/$t/{PORT} && echo $t $peer; done; true"


def reached(sandbox, *targets):
    lines = run(sandbox, probe(targets)).splitlines()
    return [line.split()[0] for line in lines]


def only(*destinations):
    return {"allow_out": list(destinations), "deny_out": [EVERYWHERE]}


class Conversation:
    """A connection from the guest that stays open."""

    def __init__(self, sandbox, target):
        script = f"set -e; exec 3<>/dev/tcp/{target}/{PORT}; read -r <&3; "
        script += "while read -r line; do echo $line >&3; read -r line <&3; echo $line; done"
        self._command = sandbox.commands.run(script, user="root", background=True, stdin=True, timeout=0)
        self._output = iter(self._command)
        assert self.goes_on()

    def goes_on(self):
        self._command.send_stdin("ping\n")
        stdout, _, _ = next(self._output, (None, None, None))
        return stdout == "ping\n"


def test_a_guest_reaches_the_internet_until_its_policy_says_otherwise(internet, sandbox):
    seen = run(sandbox, probe(["first.test", SECOND, HOST]))
    assert seen == f"first.test {HOST}\n{SECOND} {HOST}\n"
    sandbox.update_network(only("first.test"))
    assert reached(sandbox, "first.test", "second.test", SECOND) == ["first.test"]


@pytest.mark.portable
def test_no_policy_opens_the_host_or_a_closed_range(host, internet):
    closed = [HOST, HOST_ON_LAN, PRIVATE, LINK_LOCAL, "private.test"]
    assert len(host.sh(probe(closed[:-1])).splitlines()) == len(closed[:-1])
    sandbox = host.create(network={"allow_out": [EVERYWHERE, *closed]})
    assert reached(sandbox, FIRST, OPENED_PRIVATE, *closed) == [FIRST, OPENED_PRIVATE]

    send = "import socket, sys; s = socket.socket(type=2); s.bind((sys.argv[1], 0)); "
    send += f's.sendto(sys.argv[1].encode(), ("{FIRST}", {PORT}))'
    script = f"ip address add {SECOND}/32 dev lo; for a in {SECOND} 169.254.0.2; do python3 -IS -c '{send}' $a; done"
    run(sandbox, f"set -e; {script}", user="root")
    assert host.wait(lambda: internet.seen("datagram")) == ["169.254.0.2"]

    internet.on_neighbour(f"echo -n routed >/dev/udp/{FIRST}/{PORT}; echo -n direct >/dev/udp/{HOST}/{PORT}")
    run(sandbox, f"echo -n last >/dev/udp/{FIRST}/{PORT}")
    host.wait(lambda: {"direct", "last"} <= set(internet.seen("datagram")))
    assert "routed" not in internet.seen("datagram")


@pytest.mark.portable
def test_a_guest_with_too_many_connections_gets_no_more_and_still_takes_commands(internet, sandbox):
    assert reached(sandbox, FIRST) == [FIRST]
    flood = f'import socket; s = socket.socket(type=2); [s.sendto(b"", ("{FIRST}", p)) for p in range(10000, 20000)]'
    run(sandbox, f"python3 -IS -c '{flood}'")
    assert reached(sandbox, FIRST) == []


@pytest.mark.portable
def test_allow_beats_deny_and_a_denied_name_never_leaves_the_host(host, internet):
    sandbox = host.create(allow_internet_access=False)
    assert sandbox.get_info().allow_internet_access is False
    assert reached(sandbox, *PUBLIC, *NAMES) == []
    assert internet.seen("query") == []

    sandbox.update_network({"allow_out": [FIRST], "deny_out": ["203.0.113.0/27"]})
    assert sandbox.get_info().network["deny_out"] == ["203.0.113.0/27"]
    assert reached(sandbox, *PUBLIC, OPENED_PRIVATE) == [FIRST, OPENED_PRIVATE]

    sandbox.update_network(only("*.second.test"))
    assert reached(sandbox, *PUBLIC, *NAMES, *PUBLIC) == ["deep.files.second.test", SECOND]
    assert set(internet.seen("query")) == {"deep.files.second.test"}

    sandbox.update_network({"deny_out": ["first.test"]})
    assert reached(sandbox, "first.test", "second.test") == ["second.test"]
    sandbox.update_network({})
    assert reached(sandbox, "first.test", *PUBLIC) == ["first.test", *PUBLIC]


@pytest.mark.portable
def test_a_new_policy_cuts_the_connections_that_it_denies_and_no_other(host, internet):
    sandbox = host.create(network=only("first.test", "second.test", SECOND))
    kept, by_name, by_address = (Conversation(sandbox, target) for target in ("first.test", "second.test", SECOND))
    sandbox.update_network(only("first.test"))
    assert [each.goes_on() for each in (kept, by_name, by_address)] == [True, False, False]


@pytest.mark.portable
def test_the_policy_follows_the_sandbox_and_not_its_snapshots(host, internet):
    sandbox = host.create(network=only(FIRST))
    snapshot_id = sandbox.create_snapshot().snapshot_id
    (child,) = sandbox.fork(timeout=3600)
    sandbox.pause()
    sandbox.update_network(only(SECOND))
    sandbox.connect()
    assert (reached(sandbox, *PUBLIC), reached(child, *PUBLIC)) == ([SECOND], [FIRST])
    host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/rollback", {"snapshotID": snapshot_id}).raise_for_status()
    assert reached(sandbox, *PUBLIC) == [SECOND]


@pytest.mark.portable
def test_filtering_goes_on_without_the_agent_and_outlasts_its_daemon(host, internet):
    sandbox = host.create(network=only("first.test", "late.test"))
    assert reached(sandbox, "first.test") == ["first.test"]
    wait_for_name = f"until read -r </dev/tcp/late.test/{PORT}; do sleep 0.2; done"
    sandbox.commands.run(f"({wait_for_name}) >/dev/null 2>&1 &", timeout=0)

    host.stop_agent(crash=True)
    internet.publish({"late.test": SECOND})
    host.wait(lambda: SECOND in internet.seen("connection"))
    kill_daemon = 'kill -9 "$(cut -d" " -f1 "$1"/processes/agentenv-netd-*)"'
    host.sh(kill_daemon, host.runtime)
    host.start_agent()
    assert reached(sandbox, *PUBLIC, "first.test", "second.test") == [FIRST, SECOND, "first.test"]

    host.sh(kill_daemon, host.runtime)
    host.wait(lambda: reached(sandbox, "first.test", THIRD) == ["first.test"])


@pytest.mark.portable
def test_another_firewall_that_drops_is_passed_and_the_host_is_left_as_it_was(host, internet):
    def state():
        return host.sh("nft list ruleset; ip route; grep . /proc/sys/net/ipv4/conf/*/forwarding")

    host.stop_agent()
    theirs = f"""table ip filter {{
        chain INPUT {{ type filter hook input priority 0; policy drop; iif lo accept; }}
        chain FORWARD {{ type filter hook forward priority 0; policy drop; iifname docker0 accept; }}
        chain PREROUTING {{ type nat hook prerouting priority -100; ip daddr {HOST} dnat to {SECOND}; }}
    }}"""
    host.run("nft", theirs)
    try:
        before = state()
        assert "agentenv" not in before
        host.start_agent()
        sandbox = host.create()
        host.restart_agent()
        assert host.run("nft", "list", "chain", "ip", "filter", "FORWARD").count("agentenv") == 2
        assert reached(sandbox, "first.test", SECOND, HOST) == ["first.test", SECOND]
        sandbox.kill()
        host.stop_agent()
        assert state() == before
    finally:
        host.run("nft", "delete", "table", "ip", "filter")
        host.restart_agent()


@pytest.mark.portable
def test_a_firewall_that_is_loaded_later_cuts_no_guest_off_for_long(host, internet, sandbox):
    def is_mended():
        return host.run("nft", "list", "chain", "ip", "filter", "FORWARD").count("agentenv") == 2

    assert reached(sandbox, FIRST) == [FIRST]
    host.restart_agent()  # the new one has started no sandbox
    host.run(
        "nft", "flush ruleset; table ip filter { chain FORWARD { type filter hook forward priority 0; policy drop; }; }"
    )
    try:
        host.wait(is_mended)
        assert reached(sandbox, FIRST, HOST) == [FIRST]
        host.run("nft", "insert rule ip filter FORWARD reject")
        assert "warn  netns: no other firewall" in host.run("agentenv", "doctor")
    finally:
        host.run("nft", "delete", "table", "ip", "filter")


@pytest.mark.portable
def test_a_bad_policy_is_refused_and_changes_nothing(host, internet):
    sandbox = host.create(network=only(FIRST))
    for body, words in (
        ({"denyOut": ["203.0.113.300"]}, "denyOut.0: '203.0.113.300' is not an IPv4 address"),
        ({"allowOut": [FIRST] * 1025}, "at most 1024"),
        ({"allowOut": FIRST}, "allowOut"),
        ({"rules": {"*": []}}, "rules: '*' is not a name"),
        ({"dnsServers": [HOST]}, "closed to sandboxes"),
        ({"egressProxy": {"address": f"{PRIVATE}:1080"}}, "closed to sandboxes"),
        ({"egressProxy": {"address": "localhost:1080"}}, "closed to sandboxes"),
        ({"allowIn": [FIRST]}, "allowIn is not supported"),
    ):
        for reply in (
            host.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", body),
            host.api("POST", "/sandboxes", {"templateID": "base", "network": body}),
        ):
            assert (reply.status_code, words in reply.json()["message"]) == (400, True), reply.text
    assert sandbox.get_info().network == only(FIRST) | {"allow_public_traffic": True}
    assert host.api("PUT", "/sandboxes/absent/network", {}).status_code == 404
