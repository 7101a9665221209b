"""Aims some requests of schemathesis at something real, and keeps each from booting or multiplying VMs."""

import itertools
import math
import os
from collections import defaultdict

import httpx
import schemathesis

api = httpx.Client(
    base_url=os.environ["AGENTENV_URL"],
    headers={"X-API-Key": os.environ["AGENTENV_API_KEY"]},
    timeout=None,
    trust_env=False,
)
# Each operation has its own count. Fewer are aimed as it rises, since one that lands may start a VM.
calls = defaultdict(lambda: itertools.count(1))
MAX_SANDBOXES = 4


def live_sandbox():
    ids = [listed["sandboxID"] for listed in api.get("/v2/sandboxes", params={"order": "asc"}).json()]
    for surplus in ids[MAX_SANDBOXES:]:
        api.delete(f"/sandboxes/{surplus}")
    return ids[0] if ids else api.post("/sandboxes", json={"templateID": "base", "timeout": 3600}).json()["sandboxID"]


@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body if isinstance(case.body, dict) else {}
    if case.path.startswith("/nodes/"):  # a drain, or an emptied cache, would spoil all that follows
        body.update({key: value for key, value in {"status": "ready", "all": False}.items() if key in body})
    if case.path.startswith("/events/webhooks") and isinstance(body.get("url"), str):  # so that no name is looked up
        body["url"] = "http://127.0.0.1/"
    if body.get("count") in range(3, 101):
        body["count"] = 2
    for name in body.keys() & {
        "image",
        "destination",
        "templateID",
    }:  # so that it names no registry but the tests' mirror
        body[name] = body[name].replace("/", "-") if isinstance(body[name], str) else body[name]
    # It learns the names of real templates from the replies. The base must stay as it is, in its one size.
    for name in ("memory", "cpuCount", "memoryMB", "autoPauseMemory"):
        if any(str(body.get(key)).startswith("base") for key in ("templateID", "image", "snapshotID")):
            body.pop(name, None)
    if case.method == "DELETE" and case.path.startswith("/templates"):
        for values in (body, case.path_parameters or {}):
            values.update({key: "absent" for key, value in values.items() if str(value).startswith("base")})
    if not math.sqrt(next(calls[case.method, case.path])).is_integer():
        return
    if "/sandboxes/{id}" in case.path:
        case.path_parameters = {"id": live_sandbox()}
    for name in ("memory", "cpuCount", "memoryMB", "autoPauseMemory"):
        body.pop(name, None)
    for name in body.keys() & {"templateID", "snapshotID"}:
        live_sandbox()
        body[name] = "base"
