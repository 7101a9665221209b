"""Start-up. Nothing listens until the default context is warm, which is what the ready command waits for."""

import argparse
import asyncio
import gc
import logging
import socket
import tempfile
from pathlib import Path

from aiohttp import web

from .contexts import Contexts
from .routes import make_app

KEEP_ALIVE_S = 3600


async def serve(listener: socket.socket, envd_url: str, cwd: str) -> None:
    with tempfile.TemporaryDirectory(prefix="code-interpreter-", dir="/run") as sockets:
        contexts = Contexts(Path(sockets), cwd)
        try:
            await (await contexts.default("python", {})).warm_up()
            app = make_app(contexts, envd_url)
            runner = web.AppRunner(
                app, access_log=None, handler_cancellation=True, handle_signals=True, keepalive_timeout=KEEP_ALIVE_S
            )
            await runner.setup()
            gc.freeze()  # a collection would unshare these pages in each sandbox
            await web.SockSite(runner, listener).start()
            await asyncio.Future()
        finally:
            await contexts.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="code_interpreter", description=__doc__)
    parser.add_argument("--address", default="0.0.0.0")
    parser.add_argument("--port", type=int, default=49999)
    parser.add_argument("--envd", default="http://127.0.0.1:49983", metavar="URL")
    parser.add_argument("--cwd", default="/home/user", help="where a context starts, unless it says")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((options.address, options.port))
    asyncio.run(serve(listener, options.envd, options.cwd))


main()
