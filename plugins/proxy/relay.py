"""The proxy provider: who may reach which guest, and by which way."""

import hmac

from aiohttp import web

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import AgentenvError, CapacityError, InvalidError, UnavailableError
from agentenv_host.plugin.proxy import Ingress, Peer, Proxy, Router
from agentenv_plugins.proxy import headers
from agentenv_plugins.proxy.exchange import GuestExchange, PeerExchange, error_reply
from agentenv_plugins.proxy.target import UnknownSignatureError, is_for_a_guest, target_of


class HttpProxy(Proxy):
    name = "http"

    def claims(self, request: web.Request) -> bool:
        return is_for_a_guest(request)

    async def relay(self, request: web.Request, router: Router) -> web.StreamResponse:
        try:
            target = target_of(request, router.access_tokens())
            ingress = Ingress() if target.port == envd.PORT else await router.ingress(target.sandbox_id)
            given = request.headers.get(headers.TRAFFIC_TOKEN, "").encode(errors="surrogateescape")
            if ingress.traffic_token and not hmac.compare_digest(given, ingress.traffic_token.encode()):
                return error_reply(
                    403, f"the sandbox's ports are private, and {headers.TRAFFIC_TOKEN} is not its token"
                )
            host = ingress.host_mask and ingress.host_mask.replace("${PORT}", str(target.port))
            async with router.route(target.sandbox_id) as route:
                return await GuestExchange(request, route, target, host).run()
        except UnknownSignatureError as error:
            return error_reply(401, str(error))
        except InvalidError as error:
            return error_reply(400, str(error))
        except CapacityError as error:
            return error_reply(429, str(error), {"Retry-After": str(error.retry_after_s)})
        except UnavailableError as error:
            return error_reply(503, str(error))
        except AgentenvError as error:
            return error_reply(502, str(error))  # the SDKs take any other status for a fault of their own

    def sandbox_of(self, request: web.Request, router: Router) -> str | None:
        try:
            return target_of(request, router.access_tokens()).sandbox_id
        except UnknownSignatureError:
            return None

    async def forward(self, request: web.Request, peer: Peer) -> web.StreamResponse:
        return await PeerExchange(request, peer).run()
