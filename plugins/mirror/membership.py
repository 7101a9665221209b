"""The agent's part: it tells this node's mirror where the others are, and the cluster where this one is."""

import asyncio
from dataclasses import replace

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.nodes import Nodes
from agentenv_plugins.mirror.files import Files, Setup
from agentenv_plugins.mirror.identity import identity_from
from agentenv_plugins.mirror.settings import MirrorSettings

SERVICE = "mirror"
INTERVAL_S = 1


class Membership:
    def __init__(self, host: Host, nodes: Nodes) -> None:
        self._nodes = nodes
        self._files = Files(host.runtime)
        self._settings = host.settings(MirrorSettings)
        self._scale = host.timeout_scale
        self._written: Setup | None = None

    async def exchange_addresses(self) -> float:
        """Only a mirror that listens is announced, so a node with an older block server is never asked."""
        nodes, port = self._nodes, self._files.read_status().port
        name = f"[{nodes.hostname()}]" if ":" in nodes.hostname() else nodes.hostname()
        nodes.announce(SERVICE, f"https://{name}:{port}" if port else None)
        try:
            peers = {node_id: url for node_id, url in nodes.announced(SERVICE).items() if node_id != nodes.me}
        except UnavailableError:  # the mirror keeps the peers that the last agent gave it
            return INTERVAL_S
        if not self._written or peers != self._written.peers:
            self._files.write_setup(setup := replace(self._written or await self._own_setup(), peers=peers))
            self._written = setup
        return INTERVAL_S

    async def _own_setup(self) -> Setup:
        nodes, settings = self._nodes, self._settings
        return Setup(
            node_id=nodes.me,
            bind=settings.bind or nodes.hostname(),
            port=settings.port,
            identity=await asyncio.to_thread(identity_from, nodes.key_for(SERVICE)),
            timeout_s=settings.timeout_s * self._scale,
            patience_s=settings.patience_s * self._scale,
        )
