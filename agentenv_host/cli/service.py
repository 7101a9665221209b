"""The agent as a service: its signals, its reloads, and what it tells systemd."""

import asyncio
import ctypes
import faulthandler
import gc
import logging
import os
import signal

from systemd import daemon

from agentenv_host.agent.wiring import open_agent
from agentenv_host.api.server import Credentials, listening
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.state.config import Config, load_config

log = logging.getLogger(__name__)

_M_ARENA_MAX = -8
_ALLOCATIONS_BETWEEN_COLLECTIONS = 5000
"""At Python's 700, each create would be walked several times before its objects die."""


async def serve(config: Config, plugins: PluginManager, address: str) -> None:
    """Until SIGTERM or SIGINT. SIGHUP reloads the settings."""
    faulthandler.enable()  # the watchdog ends a stuck agent with SIGABRT, and this says where it was stuck
    _share_one_heap()
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[signal.Signals]()
    loop.add_signal_handler(signal.SIGHUP, signals.put_nowait, signal.SIGHUP)
    async with open_agent(config, plugins) as agent:
        credentials = Credentials(config.agent)
        gc.freeze()  # what start-up has made stays, and no later collection need walk it
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, signals.put_nowait, number)
        async with listening(agent, address, credentials):
            daemon.notify("READY=1")
            if interval_us := int(os.environ.get("WATCHDOG_USEC", "0")):
                _feed_watchdog(interval_us / 1e6 / 4)
            while await signals.get() is signal.SIGHUP:
                _reload(config, plugins, credentials)
            daemon.notify("STOPPING=1")
            log.info("stopping; running sandboxes carry on")


def _share_one_heap() -> None:
    """Call before any thread starts. glibc would give each its own, which keeps megabytes after one capture."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _feed_watchdog(interval_s: float) -> None:
    """From the event loop, so that it starves if that is stuck."""
    daemon.notify("WATCHDOG=1")
    asyncio.get_running_loop().call_later(interval_s, _feed_watchdog, interval_s)


def _reload(config: Config, plugins: PluginManager, credentials: Credentials) -> None:
    try:
        newer = load_config(plugins.settings())
        credentials.load(newer.agent.api_key)
    except Exception as error:
        log.error("the settings stay as they were: %s", error, exc_info=not isinstance(error, AgentenvError))
        return
    if left := config.apply(newer):
        log.warning("a restart is needed for the change to %s", ", ".join(left))
    log.info("the settings have been reloaded")
