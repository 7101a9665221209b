"""What envd serves, and who may call it."""

import hmac
from collections.abc import Mapping

from . import connect, files
from .control import Control, Sandbox
from .environment import reply_with_variables
from .errors import Code, RequestError
from .http_server import Exchange
from .image_process.routes import ImageProcessRoutes
from .signatures import check_signature

RPC_PREFIXES = ("/process.", "/filesystem.")
FILE_ROUTES = {("GET", "/files"): files.download, ("POST", "/files"): files.upload}


class Router:
    def __init__(
        self,
        host_address: str,
        control: Control,
        image_process: ImageProcessRoutes,
        methods: Mapping[str, connect.Handler],
    ) -> None:
        self._host_address = host_address
        self._control = control
        self._host_routes = {
            ("POST", "/init"): control.init,
            ("POST", "/sync"): control.sync,
            ("GET", "/metrics"): control.metrics,
            ("GET", "/activity"): control.activity,
            ("GET", "/memory"): control.memory,
            ("POST", "/drop-cache"): control.drop_cache,
            ("POST", "/patch/resolve"): control.resolve_paths,
            ("POST", "/patch/apply"): control.apply_patch,
            ("POST", "/volume"): control.volume,
            ("POST", "/loopback"): control.loopback,
            ("POST", "/process/start"): image_process.start,
            ("POST", "/process/status"): image_process.status,
            ("POST", "/process/output"): image_process.output,
        }
        self._client_routes: dict[tuple[str, str], connect.Handler] = {
            **FILE_ROUTES,
            ("GET", "/envs"): reply_with_variables,
            **{("POST", path): handler for path, handler in methods.items()},
        }

    async def handle(self, exchange: Exchange) -> None:
        route = exchange.head.method, exchange.head.path
        if route == ("GET", "/health"):
            exchange.reply_no_content()
        elif route in self._host_routes:
            self._require_host(exchange)
            await self._host_routes[route](exchange)
        elif (sandbox := self._authenticate(exchange)) is None:
            _refuse_token(exchange)
        else:
            await self._client_routes.get(route, _unknown_route)(exchange, sandbox)

    def _require_host(self, exchange: Exchange) -> None:
        # The address alone would admit clients, who arrive through the host's proxy. It strips the header.
        marked = exchange.head.headers.get("x-agentenv-control") == "1"
        if not marked or exchange.peer_address != self._host_address:
            raise RequestError(Code.PERMISSION_DENIED, f"only the host may call {exchange.head.path}")

    def _authenticate(self, exchange: Exchange) -> Sandbox | None:
        sandbox, head = self._control.sandbox, exchange.head
        if sandbox is None:
            return None
        token = head.headers.get("x-access-token", "").encode(errors="surrogateescape")
        if hmac.compare_digest(token, sandbox.access_token):
            return sandbox
        if (head.method, head.path) in FILE_ROUTES and "signature" in head.query:
            check_signature(head.method, head.query, sandbox.access_token)
            return sandbox
        return None


def _refuse_token(exchange: Exchange) -> None:
    error = RequestError(Code.UNAUTHENTICATED, "X-Access-Token is missing or is not this sandbox's token")
    if exchange.head.path.startswith(RPC_PREFIXES):
        exchange.reply_json(error.code.status, connect.describe(error))
    else:
        exchange.fail(error)


async def _unknown_route(exchange: Exchange, sandbox: Sandbox) -> None:
    head = exchange.head
    if head.path.startswith(RPC_PREFIXES):
        connect.fail(exchange, RequestError(Code.UNIMPLEMENTED, f"envd does not implement {head.path}"))
    else:
        exchange.fail(RequestError(Code.NOT_FOUND, f"envd has no route {head.method} {head.path}"))
