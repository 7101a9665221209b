"""What the agent tells a real mirror, and what it announces of it."""

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.nodes import Nodes
from agentenv_plugins.mirror.hooks import agentenv_tasks
from agentenv_plugins.mirror.settings import MirrorSettings
from tests.hosts.host import free_ports


class Members(Nodes):
    me = "a"

    def __init__(self):
        self.urls, self.is_loaded = {"b": "https://127.0.0.1:1"}, True

    def hostname(self):
        return "127.0.0.1"

    def key_for(self, purpose):
        return purpose.encode()

    def announce(self, service, url):
        self.urls[self.me] = url

    def announced(self, service):
        if not self.is_loaded:
            raise UnavailableError("etcd is down")
        return {node_id: url for node_id, url in self.urls.items() if url}


def tasks_of(peer, nodes, **settings):
    return agentenv_tasks(Host(peer.folder, peer.folder, "0", 1, None, {"mirror": MirrorSettings(**settings)}), nodes)


async def test_a_mirror_is_announced_only_once_it_listens_and_keeps_its_peers_without_etcd(make_peer):
    (peer := make_peer()).stop()
    (port,) = free_ports(1)
    (step,) = tasks_of(peer, nodes := Members(), port=port)
    await step()
    assert nodes.urls["a"] is None
    assert (peer.status.port, peer.status.peers) == (port, 1)
    await step()
    assert nodes.urls["a"] == f"https://127.0.0.1:{port}"

    (next_agents_step,), nodes.is_loaded = tasks_of(peer, nodes, port=port), False
    await next_agents_step()
    assert peer.status.peers == 1


def test_an_agent_that_has_left_its_cluster_or_turned_the_mirror_off_closes_the_port(make_peer):
    for nodes, settings in ((None, {}), (Members(), {"enabled": False})):
        peer = make_peer()
        assert peer.status.port
        assert tasks_of(peer, nodes, **settings) == []
        assert peer.status.port is None
