"""The agent's relay: routes and authorises a connection's requests, and hands it to a worker at one for a guest."""

import socket
from contextlib import closing
from functools import partial

from agentenv_host.plugin.proxy import ProtocolFactory, Route, Router
from agentenv_plugins.proxy import heads
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.dial import dial
from agentenv_plugins.proxy.message import Message
from agentenv_plugins.proxy.pools import ApiPool, Pools
from agentenv_plugins.proxy.ports import EXTENSION, ports_in
from agentenv_plugins.proxy.refusals import RefusalError, check_token
from agentenv_plugins.proxy.relay import PROOF, TOKEN, Relay
from agentenv_plugins.proxy.target import Target
from agentenv_plugins.proxy.workers import Workers


class AgentRelay(Relay):
    def __init__(self, client: Client, router: Router, api: ProtocolFactory, pools: Pools, workers: Workers) -> None:
        super().__init__(client)
        self._router = router
        self._api = ApiPool(api, client)
        self._pools = pools
        self._workers = workers

    async def run(self) -> None:
        with closing(self._api):
            await super().run()

    async def _serve(self, request: Message, target: Target | None) -> None:
        if not target:
            await self._forward(request, self._api, heads.for_api(request))
            return
        router, sandbox_id, port = self._router, target.sandbox_id, target.port
        method, path = request.method.decode(), request.path.decode()
        if sandbox_id is None:
            sandbox_id = router.signer(method, path)
        if peer := await router.peer_for(sandbox_id, method, path, request.headers.get(PROOF, b"").decode("latin-1")):
            await self._forward(request, self._pools.of_peer(peer), heads.for_peer(request, peer.proof), port)
            return
        if sandbox_id is None:
            raise RefusalError(401, "the signature is wrong, or its sandbox is gone")

        ingress = await router.ingress(sandbox_id)
        check_token(ingress, port, request.headers.get(TOKEN, b""))
        if await self._workers.hand_over(self._client, None if target.sandbox_id else sandbox_id):
            return
        async with router.route(sandbox_id) as route:
            ports = ports_in(router.network_fields(sandbox_id, EXTENSION))
            pool = self._pools.of_guest(route.ended, port, partial(_dial_at_once, route), ports)
            await self._forward_to_guest(request, target, ingress, pool)


async def _dial_at_once(route: Route, port: int) -> socket.socket:
    return dial(route, port)
