"""Aims every other request of schemathesis at something real, and keeps each from booting or multiplying VMs."""

import itertools
import os

import httpx
import schemathesis

api = httpx.Client(
    base_url=os.environ["AGENTENV_URL"],
    headers={"X-API-Key": os.environ["AGENTENV_API_KEY"]},
    timeout=None,
    trust_env=False,
)
turns = itertools.cycle([True, False])
MAX_SANDBOXES = 4


def live_sandbox():
    ids = [listed["sandboxID"] for listed in api.get("/v2/sandboxes", params={"order": "asc"}).json()]
    for surplus in ids[MAX_SANDBOXES:]:
        api.delete(f"/sandboxes/{surplus}")
    return ids[0] if ids else api.post("/sandboxes", json={"templateID": "base", "timeout": 3600}).json()["sandboxID"]


@schemathesis.hook
def before_call(context, case, kwargs):
    if not next(turns):
        return
    if "/sandboxes/{id}" in case.path:
        case.path_parameters = {"id": live_sandbox()}
    if isinstance(body := case.body, dict):
        for name in ("memory", "cpuCount", "memoryMB", "count", "autoPauseMemory"):
            body.pop(name, None)
        for name in body.keys() & {"templateID", "snapshotID"}:
            live_sandbox()
            body[name] = "base"
