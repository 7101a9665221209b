"""An operator follows docs/deployment.md. Its last section says what this cannot try."""

import csv
import itertools
import json
import re
import shlex
import time
from contextlib import ExitStack

import pytest

from tests.deployment.page import PYTHON, Page, blocks
from tests.hosts.cluster import SERVICES, open_switch
from tests.hosts.host import TIMEOUT_SCALE, eventually
from tests.hosts.machine import open_machine
from tests.hosts.services import ACCESS, s3_server

SILENT_S = 65
"""Debian's HAProxy ends a stream after 50 s, and nginx after 60."""
CLIENT = f"{PYTHON} -m tests.deployment.client_on_workstation"
CURL_ETCD = "curl -sS --fail --cacert /etc/etcd/ca.crt --cert /etc/etcd/node.crt --key /etc/etcd/node.key"


class Site:
    """Bare hosts and an S3 server, and what the page leaves to the operator."""

    def __init__(self, folder, undo):
        self._folders, self._undo = (folder / f"machine{number}" for number in itertools.count()), undo
        self._switch = undo.enter_context(open_switch(folder))
        s3 = s3_server(folder / "s3", self._switch, SERVICES, full=True)
        undo.callback(s3.kill)
        s3.launch()
        self.workstation = self.new_machine("workstation", 20)
        self.nodes = [self.new_machine(f"node{number}", 10 + number) for number in (1, 2, 3)]
        self.page = Page(self.workstation, self.nodes)
        self.page.replace("S3_ENDPOINT=https://s3.example.com", f"S3_ENDPOINT={s3.url}")
        self.page.replace("S3_KEY_ID=your-key-id", f"S3_KEY_ID={ACCESS['access_key_id']}")
        self.page.replace("S3_SECRET=your-secret", f'S3_SECRET="{ACCESS["secret_access_key"]}"')
        self.page.replace("agentenv install", "systemctl restart agentenv-host")
        s3.wait_until_ready()

    def new_machine(self, name, number):
        machine = self._undo.enter_context(open_machine(next(self._folders), name, self._switch, number))
        self._undo.callback(lambda: print(machine.log()))
        return machine

    def copy_folders(self, nodes):
        for node in nodes:
            archive = self.workstation.sh(f"tar -C ~/cluster/{node.name} -c . | base64")
            node.sh("mkdir -p /root/deploy; base64 -d | tar -C /root/deploy -x", archive)

    def publish_in_dns(self, nodes):
        records = " ".join(f"--address=/sandbox.example.com/{node.address}" for node in nodes)
        self.workstation.sh(f"""
            echo nameserver 127.0.0.1 >/etc/resolv.conf
            [ ! -e /run/dns.pid ] || {{ pid=$(cat /run/dns.pid); kill $pid; tail --pid=$pid -f /dev/null; }}
            dnsmasq --conf-file=/dev/null --no-resolv --local=/example.com/ --pid-file=/run/dns.pid {records}
        """)

    def client(self, *arguments):
        return self.workstation.sh(f"{CLIENT} {shlex.join(arguments)}").strip()

    def expect_balancing(self, balancers, *, members, alive):
        def is_as_expected(node):
            rows = csv.DictReader(node.sh("curl -s 'http://127.0.0.1:8404/;csv' || true").splitlines())
            checked = (row for row in rows if row["check_status"] and not row["status"].startswith("DOWN"))
            up = {(row["# pxname"], row["svname"]) for row in checked if row["check_status"] != "INI"}
            time.sleep(0.2)
            return up == {("members", each.name) for each in members} | {("alive", each.name) for each in alive}

        eventually(lambda: all(map(is_as_expected, balancers)), 60 * TIMEOUT_SCALE, "HAProxy's health checks")


@pytest.fixture
def site(tmp_path):
    with ExitStack() as undo:
        yield Site(tmp_path, undo)


def id_of(node):
    return node.sh("cat /var/lib/agentenv/node_id").strip()


def deploy(site):
    site.page.follow("1.", "2.", "3.")
    site.workstation.sh("apt-get install -y --no-install-recommends dnsmasq-base", downloads=True)
    site.publish_in_dns(site.nodes)
    site.copy_folders(site.nodes)
    site.page.follow("4.", "5.", "6.", "7.")
    site.expect_balancing(site.nodes, members=site.nodes, alive=site.nodes)
    site.page.follow("8.")


def maintain_etcd(site):
    a = site.nodes[0]
    url = f"https://{a.address}:2379"
    assert "etcd_server_quota_backend_bytes 8.589934592e+09" in a.sh(f"{CURL_ETCD} {url}/metrics")
    assert re.search("recognized and used.*COMPACTION_RETENTION.*1h", a.sh("cat /var/log/etcd.service.log"))
    a.sh(f"! curl --cacert /etc/etcd/ca.crt --cert /etc/haproxy/public.pem {url}/health")
    assert "Finished defragmenting" in a.sh("env -i PATH=/usr/bin $(cut -d' ' -f7- /etc/cron.d/etcd-defrag) 2>&1")

    member_id = json.loads(a.sh("etcd-admin member list --write-out=json"))["members"][0]["ID"]
    alarm = {"action": "ACTIVATE", "alarm": "NOSPACE", "memberID": str(member_id)}
    a.sh(f"{CURL_ETCD} {url}/v3/maintenance/alarm -d @-", json.dumps(alarm))
    assert "database space exceeded" in a.sh("! etcd-admin lease grant 5 2>&1")
    site.page.follow("When etcd is full")
    a.sh("etcd-admin lease grant 5")


def cut_off_from_etcd(site, running):
    """First one node, which is then avoided, and then all, which are then all used."""
    a, b, c = nodes = site.nodes
    chain = "chain out { type filter hook output priority 0; tcp dport 2379 reject with tcp reset; }"
    for newly_cut_off, members in (([c], [a, b]), ([a, b], [])):
        for node in newly_cut_off:
            node.sh(f"nft 'table inet trouble {{ {chain}; }}'")
        site.expect_balancing(nodes, members=members, alive=nodes)
        site.client("read", running)
    for node in nodes:
        node.sh("nft delete table inet trouble")
    site.expect_balancing(nodes, members=nodes, alive=nodes)


def renew_certificates(site, nodes):
    def serials():
        show = "openssl s_client -connect {}:{} 2>/dev/null | openssl x509 -noout -serial || true"
        return [node.sh(show.format(node.address, port)) for node in nodes for port in (443, 7443, 2379)]

    before = serials()
    assert all(before)
    site.page.follow("3.")
    site.copy_folders(nodes)
    site.page.follow("Renewing", only_on=nodes)
    eventually(lambda: all(now := serials()) and set(now).isdisjoint(before), 30 * TIMEOUT_SCALE, "new certificates")


def replace_node3(site, lost_id):
    a = site.nodes[0]
    eventually(lambda: lost_id not in a.sh("sleep 1; agentenv nodes"), 90 * TIMEOUT_SCALE, "the end of its lease")
    site.page.replace("agentenv nodes rm 3e440c54", f"agentenv nodes rm {lost_id}")
    site.page.follow("Replacing")
    site.nodes[2] = new = site.new_machine("node3", 13)
    site.copy_folders([new])
    site.page.follow("4.", "5.", "6.", "7.", only_on=[new])
    site.expect_balancing(site.nodes, members=site.nodes, alive=site.nodes)
    return new


@pytest.mark.vm
@pytest.mark.portable
@pytest.mark.full
def test_the_page_leads_from_bare_hosts_to_a_cluster_that_outlasts_one_of_them(site):
    deploy(site)
    maintain_etcd(site)
    a, b, c = site.nodes
    sandbox = site.client("create_on", lost_id := id_of(c))
    cut_off_from_etcd(site, sandbox)

    a.sh(f"agentenv pause --stored-within 80 {sandbox}")
    c.power_off()
    site.publish_in_dns([a, b])
    site.expect_balancing([a, b], members=[a, b], alive=[a, b])
    site.client("resume_and_kill", sandbox)

    streams = site.workstation.start(f"{CLIENT} streams")
    assert streams.stdout.readline(), streams.stderr.read()
    silent_until = time.monotonic() + SILENT_S
    renew_certificates(site, [a, b])
    new = replace_node3(site, lost_id)
    time.sleep(max(silent_until - time.monotonic(), 0))
    errors = streams.communicate("\n")[1]
    assert streams.returncode == 0, errors

    site.publish_in_dns([new])
    site.client("resume_and_kill", site.client("create_on", id_of(new)))
    assert not site.page.not_run


def test_every_block_says_where_to_run_it_and_is_in_a_language_that_the_test_runs():
    assert {block.language for block in blocks()} == {"sh", "python"}
