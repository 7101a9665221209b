"""A worker's relay: carries requests to this node's guests, and hands the connection back at any other."""

from contextlib import suppress

from agentenv_host.plugin.errors import InvalidError, UnavailableError
from agentenv_plugins.proxy.agent_link import AgentLink
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.message import Message, StreamError
from agentenv_plugins.proxy.pools import Pools
from agentenv_plugins.proxy.refusals import check_token
from agentenv_plugins.proxy.relay import TOKEN, Relay
from agentenv_plugins.proxy.target import Target


class WorkerRelay(Relay):
    def __init__(self, client: Client, agent: AgentLink, pools: Pools) -> None:
        super().__init__(client)
        self._agent = agent
        self._pools = pools

    async def _serve(self, request: Message, target: Target | None) -> None:
        client, agent = self._client, self._agent
        sandbox_id, client.signer = client.signer or (target and target.sandbox_id), None
        if not (
            target
            and sandbox_id
            and (lease := agent.leases.use(sandbox_id) or await agent.ask(sandbox_id, target.port, request))
        ):
            try:
                await agent.hand_back(client)
            except StreamError as error:
                request.keep_alive = False
                raise InvalidError(f"what follows the request's head is not valid HTTP: {error}") from None
            except OSError as error:
                raise UnavailableError(f"the proxy cannot pass the connection on: {error.strerror}") from None
            return
        try:
            check_token(lease.ingress, target.port, request.headers.get(TOKEN, b""))
            pool = self._pools.of_guest(lease.route.ended, target.port, lease.route.dial, lease.ports)
            await self._forward_to_guest(request, target, lease.ingress, pool)
            if agent.retired.is_set():  # a later agent hears only of the routes that are leased
                pool.close()
            await client.flush()  # an agent that stops ends the workers that hold no lease
        finally:
            agent.leases.finish(lease)
        if agent.retired.is_set() and request.is_complete and request.keep_alive and not client.transport.is_closing():
            client.take(request)
            with suppress(StreamError, OSError):  # then its next request meets the same, and is told
                await agent.hand_back(client)  # to close it would race with the client's next request
