"""Makes one call to a cluster, and records it in the history."""

import itertools
import time

import httpx

from tests.chaos.history import APPEND, CREATE, DELETE, DESCRIBE, FORK, KILL, LIST, PAUSE, RESUME, SNAPSHOT, Call
from tests.hosts.host import API_KEY
from tests.hosts.keeper import guest_request

FOR_LONG = {"timeout": 86400}
STORED_WITHIN_S = 5


class Client:
    """Nothing is retried. `via` is the node to ask, and `on` the one to start a sandbox on, or None for any."""

    def __init__(self, history, patience_s):
        self._history = history
        self._http = httpx.Client(trust_env=False, timeout=patience_s, limits=httpx.Limits(max_keepalive_connections=0))
        self._numbers = itertools.count(1)
        self._zero = time.monotonic()

    def now(self):
        return time.monotonic() - self._zero

    def create(self, via, snapshot, on=None):
        def read(reply):
            return {"made": (reply["sandboxID"],), "node": reply["clientID"]}

        return self._api(CREATE, snapshot, via, "POST /sandboxes", {"templateID": snapshot} | FOR_LONG, read, on)

    def append(self, via, sandbox):
        def read(reply):
            return {"number": number, "memory": tuple(reply[0]), "disk": tuple(reply[1])}

        number = next(self._numbers)
        return self._call(APPEND, sandbox, via, f"POST /{number}", None, read, guest_request(via, sandbox)["headers"])

    def describe(self, via, sandbox, *, wait=False):
        def read(reply):
            return {"node": reply["clientID"], "state": reply["state"], "stored": reply["stored"]}

        query = f"?waitForStored={STORED_WITHIN_S * via.scale}" if wait else ""
        return self._api(DESCRIBE, sandbox, via, f"GET /sandboxes/{sandbox}{query}", None, read)

    def pause(self, via, sandbox):
        return self._api(PAUSE, sandbox, via, f"POST /sandboxes/{sandbox}/pause", {})

    def resume(self, via, sandbox, on=None):
        request = f"POST /sandboxes/{sandbox}/resume"
        return self._api(RESUME, sandbox, via, request, FOR_LONG, lambda reply: {"node": reply["clientID"]}, on)

    def fork(self, via, sandbox, count):
        def read(reply):
            return {"made": tuple(each["sandbox"]["sandboxID"] for each in reply if each.get("sandbox"))}

        return self._api(FORK, sandbox, via, f"POST /sandboxes/{sandbox}/fork", {"count": count} | FOR_LONG, read)

    def snapshot(self, via, sandbox):
        request, body = f"POST /sandboxes/{sandbox}/snapshots", {"name": f"chaos-{next(self._numbers)}"}
        return self._api(SNAPSHOT, sandbox, via, request, body, lambda reply: {"made": (reply["snapshotID"],)})

    def kill(self, via, sandbox):
        return self._api(KILL, sandbox, via, f"DELETE /sandboxes/{sandbox}")

    def delete(self, via, snapshot):
        return self._api(DELETE, snapshot, via, f"DELETE /templates/{snapshot}")

    def list(self, via):
        def read(reply):
            return {"listed": tuple(each["sandboxID"] for each in reply)}

        return self._api(LIST, "", via, "GET /v2/sandboxes?limit=1000", None, read)

    def _api(self, kind, subject, via, request, body=None, read=None, on=None):
        headers = {"X-API-Key": API_KEY} | ({"Agentenv-Node": on.id} if on else {})
        return self._call(kind, subject, via, request, body, read, headers)

    def _call(self, kind, subject, via, request, body, read, headers):
        (method, path), began = request.split(), self.now()
        try:
            reply = self._http.request(method, via.url + path, json=body, headers=headers)
        except httpx.TransportError as error:
            seen = {"status": None, "error": type(error).__name__}
        else:
            seen = {"status": reply.status_code}
            if reply.is_success:
                seen |= read(reply.json()) if read else {}
            else:
                seen["error"] = reply.text[:400]
            if reply.status_code == 404 and kind not in (APPEND, CREATE, DELETE):
                seen["ending"] = (reply.json().get("ending") or {"reason": "unknown"})["reason"]
        call = Call(kind, subject, began, self.now(), via=via.id, **seen)
        self._history.calls.append(call)
        return call
