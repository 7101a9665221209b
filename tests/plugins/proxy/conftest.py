"""The proxy on uvloop, between a client and a guest whose every byte the test writes."""

import asyncio
import tempfile
from contextlib import AsyncExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop
from aiohttp import web

from agentenv_host.plugin import envd
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.proxy import Route
from agentenv_host.testing.hosts import TIMEOUT_SCALE, running
from agentenv_host.testing.namespaces import Namespace
from agentenv_host.testing.web_guests import PORT, WebGuest, WebGuestRouter, front
from agentenv_plugins.proxy.provider import HttpProxy
from agentenv_plugins.proxy.settings import ProxySettings
from tests.plugins.proxy.ends import SANDBOX, End, in_time
from tests.plugins.proxy.in_loop import InLoopSupervisor


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


async def _api(request):
    if request.path == "/file":
        return web.FileResponse(__file__)
    if request.path == "/websocket":
        await (websocket := web.WebSocketResponse()).prepare(request)
        await websocket.send_str(await websocket.receive_str())
        return websocket
    size = int(request.query.get("size", 0))
    return web.Response(
        body=b"x" * size if size else b"%d bytes for %b" % (len(await request.read()), request.host.encode())
    )


@pytest.fixture(params=[0, 1], ids=["in the agent", "in a worker"])
def workers(request):
    return request.param


@pytest.fixture
async def rig(workers):
    """`connect()` gives a new client's end, and `accept()` the guest's end of the next connection to it.

    `stop()` stops the agent's side of the proxy, and `start()` starts another.
    """
    accepted, ends, guest = asyncio.Queue(), [], WebGuest(SANDBOX)

    def new_end(*streams):
        ends.append(End(*streams))
        return ends[-1]

    async def connect():
        return new_end(*await asyncio.open_connection(*rig.address))

    async def listen(port, **options):
        (listener := namespace.socket()).bind((GUEST_ADDRESS, port))
        server = await asyncio.start_server(
            lambda *streams: accepted.put_nowait(new_end(*streams)), sock=listener, **options
        )
        undo.callback(server.close)

    async def start():
        provider = await proxy.enter_async_context(running(HttpProxy(host)))
        api = web.Server(_api, handler_cancellation=True)
        rig.address = await proxy.enter_async_context(front(provider, router, api))

    async with AsyncExitStack() as undo:
        namespace = undo.enter_context(closing(Namespace.create()))
        namespace.ip(f"address add {GUEST_ADDRESS}/32 dev lo")
        guest.route, guest.next_transition = Route(namespace.socket, asyncio.Future()), asyncio.Future()
        for port in (PORT, envd.PORT):
            await listen(port)
        runtime = Path(undo.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        undo.push_async_callback((supervisor := InLoopSupervisor()).end_all)
        host = Host(runtime, runtime, "tag", TIMEOUT_SCALE, supervisor, {"proxy": ProxySettings(workers=workers)})
        proxy, router = await undo.enter_async_context(AsyncExitStack()), WebGuestRouter({SANDBOX: guest})
        rig = SimpleNamespace(
            connect=connect,
            accept=lambda: in_time(accepted.get()),
            stop=proxy.aclose,
            accepted=accepted,
            start=start,
            listen=listen,
            supervisor=supervisor,
            runtime=runtime,
            guest=guest,
            router=router,
        )
        await start()
        yield rig
        for end in ends:
            end.writer.transport.abort()
