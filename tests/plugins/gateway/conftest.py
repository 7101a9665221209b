"""The gateway's two halves in this process, with a test as the guest, the network provider and the servers."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack
from ipaddress import IPv4Address
from types import SimpleNamespace

import pytest

from agentenv_host.plugin import linux
from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.network import Diverted, EgressPolicy
from agentenv_host.plugin.sockets import reset_on_close
from agentenv_host.vm.network_extensions import NetworkExtensions
from agentenv_plugins.gateway.client import GatewayDaemon
from agentenv_plugins.gateway.extension import GatewayExtension
from agentenv_plugins.gateway.gatewayd import Gateway
from agentenv_plugins.gateway.protocol import Places
from agentenv_plugins.gateway.settings import GatewaySettings

CLOSED = IPv4Address("10.0.0.1")


class Node:
    def __init__(self, folder, shared, settings):
        (folder / "run").mkdir(parents=True)
        tables = {"gateway": GatewaySettings(**settings)}
        self.host = Host(folder, folder / "run", "00000000", 1, None, tables)
        self.extension = GatewayExtension(self.host, SimpleNamespace(is_closed=CLOSED.__eq__), shared)
        self.extension._daemon.refresh = self._refresh
        self.extensions, self.daemon = NetworkExtensions([self.extension]), None

    async def _refresh(self, sandbox_id):
        self.daemon = self.daemon or Gateway(Places(self.host.runtime / "gateway"))
        await self.daemon.refresh(sandbox_id)

    async def set_network(self, fields=(), *allow, sandbox_id="me"):
        policy = EgressPolicy(allow=allow, internet_access=False)
        self.stored = await self.extensions.accept(dict(fields), policy)
        await self.extensions.detach(sandbox_id, keeping=self.stored)
        return await self.extensions.attach(sandbox_id, self.stored, policy)

    async def call(self, name, reference="", /, **parts):
        """One of the secrets' operations, by its method's name."""
        (operation,) = (each for each in self.extension.operations() if each.function.__name__ == name)
        arguments = {"query": operation.query.model_validate(parts)} if operation.query else {}
        arguments |= {"body": operation.body.model_validate_json(json.dumps(parts))} if operation.body else {}
        self.last_call = SimpleNamespace(id=reference, headers={}, caller=current_caller())
        result = await operation.function(self.last_call, **arguments)
        return operation.reply and operation.reply.dump_python(result, by_alias=True, exclude_unset=True)

    async def dial(self, *names, port=None, **options):
        """As the guest: to the service of that name or, with a port, to that port of loopback."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            guest, (accepted, _) = socket.create_connection(listener.getsockname()), listener.accept()
        reset_on_close(accepted)
        sockets = [accepted, socket.socket()] if port else [accepted]
        if not self.daemon.take(Diverted(label="me", address="127.0.0.1", port=port or 80, names=names), sockets):
            for each in sockets:
                each.close()
        return await asyncio.open_connection(sock=guest, **options)


@pytest.fixture
async def start_node(tmp_path, monkeypatch):
    async def start(shared=None, **settings):
        nodes.append(node := Node(tmp_path / f"node{len(nodes)}", shared, settings))
        await node.extension.start()
        await node.extension.recovered(())
        stack.push_async_callback(node.extension.stop)
        stack.push_async_callback(node.extension.detach, "me")
        return node

    for name in ("mount", "unmount"):
        monkeypatch.setattr(linux, name, lambda *_, **__: None)
    monkeypatch.setattr(GatewayDaemon, "stop", lambda _: asyncio.sleep(0))
    nodes = []
    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def listen():
    """Starts a server on loopback, and returns its port."""

    async def start(handler, **options):
        async def serve(reader, writer):
            try:
                await handler(reader, writer)
            except (EOFError, OSError):
                pass
            finally:
                writer.close()

        servers.append(server := await asyncio.start_server(serve, "127.0.0.1", 0, **options))
        return server.sockets[0].getsockname()[1]

    servers = []
    yield start
    for server in servers:
        server.close()
