"""What other plugins may do with the cluster: call its nodes, and share small values."""

import hmac
import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from agentenv_host.plugin.errors import STATUSES, HostError, UnavailableError
from agentenv_host.plugin.nodes import Nodes
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.peers import AS_CLIENT_HEADER, Peers, json_of
from agentenv_plugins.cluster.removal import Removal
from agentenv_plugins.cluster.session import Session
from agentenv_plugins.cluster.settings import ClusterSettings

_ERRORS = {status: kind for kind, status in STATUSES.items()}


class EtcdNodes(Nodes):
    removal: Removal
    """For this plugin's own route."""

    def __init__(self, settings: ClusterSettings, session: Session, peers: Peers, node_id: str) -> None:
        self.me = node_id
        self._settings = settings
        self._session = session
        self._peers = peers

    def ids(self) -> Sequence[str]:
        view = self._session.view
        return sorted({self.me, *view.loaded_members(), *view.owners})

    def is_lost(self, node_id: str) -> bool:
        return self._session.may_fail_over and node_id not in self._session.view.members

    async def call(self, node_id: str, method: str, path: str, body: object = None) -> Any:
        if not (member := self._session.view.members.get(node_id)):
            raise UnavailableError(f"node {node_id} is down, or out of the cluster")
        content = b"" if body is None else json.dumps(body).encode()
        reply = await self._peers.send(member, method, path, content, {AS_CLIENT_HEADER: "1"})
        if reply.status >= 400:
            raise _ERRORS.get(reply.status, HostError)(json_of(reply)["message"])
        return json_of(reply) if reply.body else None

    def hostname(self) -> str:
        return urlsplit(self._settings.url or "").hostname or ""

    def announce(self, service: str, url: str | None) -> None:
        if url:
            self._session.services[service] = url
        else:
            self._session.services.pop(service, None)

    def announced(self, service: str) -> Mapping[str, str]:
        members = self._session.view.loaded_members().values()
        return {member.id: member.services[service] for member in members if service in member.services}

    def key_for(self, purpose: str) -> bytes:
        assert self._settings.secret
        return hmac.digest(self._settings.secret.get_secret_value().encode(), f"key for {purpose}".encode(), "sha256")

    async def read(self, name: str) -> str | None:
        (item,) = await self._session.require().get(self._session.keys.plugins + name)
        return item.value.decode() if item and item.value is not None else None

    async def read_all(self, folder: str) -> Mapping[str, str]:
        client, prefix = self._session.require(), self._session.keys.plugins
        items = client.scan(etcd.under(f"{prefix}{folder}/"))
        return {item.key.removeprefix(prefix): (item.value or b"").decode() async for item in items}

    async def swap(self, name: str, old: str | None, new: str | None, kept_s: int | None) -> bool:
        key = self._session.keys.plugins + name
        condition = etcd.absent(key) if old is None else etcd.equal(key, old)
        lease = 0 if new is None or kept_s is None else await self._session.lease_for(kept_s)
        change = etcd.delete(key) if new is None else etcd.put(key, new, lease)
        return await self._session.require().commit([condition], [change]) is not None
