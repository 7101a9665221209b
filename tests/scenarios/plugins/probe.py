"""A plugin with every hook that is not about providers. A sandbox's metadata tells it how to behave."""

import dataclasses
import sys
import threading
from pathlib import Path

from aiohttp import web

from agentenv_host.plugin.errors import CapacityError, DeniedError, NotFoundError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.provider import Check

seen = []
released = threading.Event()


class ProbeSettings(Settings):
    table = "probe"
    live = True
    most: int = 100


@hookimpl
def agentenv_settings():
    return ProbeSettings


@hookimpl
def agentenv_checks():
    return [Check("a licence", not Path(__file__).with_name("revoked").exists(), "renew it")]


@hookimpl
def agentenv_review(host, proposal):
    if len(proposal.others) >= host.settings(ProbeSettings).most:
        raise CapacityError("the probe has enough")
    match proposal.metadata.get(proposal.action):
        case "deny":
            raise DeniedError(f"no {proposal.action} today")
        case "raise":
            raise RuntimeError("a bug\nERROR forged")
        case "exit":
            sys.exit(1)
        case "hang":
            threading.Event().wait()
        case "nonsense":
            return False
        case "mistype":
            return dataclasses.replace(proposal, timeout_s="soon")
        case "amend":
            return dataclasses.replace(proposal, environment={**proposal.environment, "ADDED": "yes"}, timeout_s=777)
    return None


@hookimpl
def agentenv_observe(transition):
    reason = transition.ending and transition.ending.reason
    seen.append([transition.sandbox.sandbox_id, transition.before, transition.sandbox.state, reason])
    match transition.sandbox.metadata.get("observe"):
        case "raise":
            raise RuntimeError("a bug")
        case "hang":
            released.wait()


@hookimpl
def agentenv_routes(sandboxes):
    async def report(request):
        return web.json_response({"seen": seen, "states": {each.sandbox_id: each.state for each in sandboxes()}})

    async def release(request):
        released.set()
        raise NotFoundError("released")

    return [web.get("/report", report), web.post("/release", release)]
