"""Calls every route of the OpenAPI document with one team's key and another team's ids.

A new route needs `access=`. If the tables below cannot make a valid request for it, it needs an entry there too.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import quote

HASH = "ab" * 16
VOLUME = "owners-volume"
EVENTS = {"allowed_ranges": ["127.0.0.1/32"]}
"""The settings that a lone host needs for the walk's webhooks."""
ABSENT = {
    "sandbox": "absent00000000000000",
    "ended": "absent00000000000001",
    "snapshot": "absent-snapshot",
    "template": "absent-template",
    "build": "00000000-0000-4000-8000-00000000abcd",
    "secret": "absent-secret",
    "secret_id": "sec_" + "0" * 36,
    "key": "00000000-0000-4000-8000-00000000abce",
    "webhook": "00000000-0000-4000-8000-00000000abcf",
    "volume": "0" * 32,
}

KINDS_OF_ID = {
    r"(/v2)?/sandboxes/": ["sandbox", "ended"],
    r"/snapshots/": ["snapshot"],
    r"(/v2)?/templates/": ["template"],
    r"/secrets/": ["secret", "secret_id"],
    r"/api-keys/": ["key"],
    r"/events/sandboxes/": ["sandbox", "ended"],
    r"/events/webhooks/": ["webhook"],
    r"/volumes/": ["volume"],
}
"""By the start of a path, what its {id} is tried with."""

BODIES = {
    "POST /sandboxes/{id}/timeout": {"timeout": 1},
    "PUT /sandboxes/{id}/paused-retention": {"pausedRetentionSeconds": 1},
    "POST /sandboxes/{id}/rollback": {"snapshotID": "base"},
    "POST /snapshots/{id}/grade": {"templateID": "base", "paths": ["/home"]},
    "POST /v2/templates/{id}/builds/{build}": {"fromTemplate": "base"},
    "PATCH /v2/templates/{id}": {"public": True},
    "POST /secrets/{id}": {"value": "replaced"},
}
"""For the routes with an {id} that would refuse an empty body before they look for it."""

QUERIES = {"/snapshots/{id}/disk/file": "?path=/etc/hostname", "/uploads/{id}": "?permit=9999999999-00"}
QUERIES |= {f"/volumecontent/{{id}}/{kind}": "?path=/a" for kind in ("path", "dir", "file")}


def _webhook_to(host):
    """It is disabled, so nothing is sent. A node of a cluster has an address."""
    url = f"http://{getattr(host, 'address', '127.0.0.1')}:9/"
    return {"name": "off", "url": url, "events": ["sandbox.lifecycle.killed"], "signatureSecret": "x", "enabled": False}


def _in_bodies_and_queries(host, ids, metadata):
    """By route: the requests that name the owner's things in other ways. Each is a query, a body and a status."""
    sandbox, snapshot, template = ids["sandbox"], ids["snapshot"], ids["template"]
    labels = "?metadata=" + quote("&".join(map("=".join, metadata.items())))
    drive = {"driveID": "d", "source": {"image": snapshot}}
    rule = {"site.test": [{"transform": {"headers": {"Auth": f"${{e2b.secrets.{ids['secret']}}}"}}}]}
    creates = [
        ("", {"templateID": snapshot}, 404),
        ("", {"templateID": snapshot + "x"}, 404),  # which must not be told the name that it nearly is
        ("", {"templateID": f"~{ids['team']}~{snapshot}"}, 404),
        ("", {"templateID": "base", "attachedDrives": [drive]}, 404),
        ("", {"templateID": "base", "volumeMounts": [{"name": VOLUME, "path": "/mnt"}]}, 400),
        ("", {"templateID": "base", "network": {"rules": rule}}, 400),
    ]
    group = [("", {"metadata": metadata}, 200)]
    return {
        "POST /sandboxes": creates,
        "POST /v2/sandboxes": creates,
        "POST /sandboxes-cold": [("", {"image": "base", "attachedDrives": [drive]}, 404)],
        "GET /v2/sandboxes": [(labels, None, 200), (f"?teamID={ids['team']}", None, 200)],
        "GET /snapshots": [(query, None, 200) for query in (labels, f"?name={snapshot}", f"?sandboxID={sandbox}")],
        "GET /endings": [(labels, None, 200)],
        "GET /events": [(f"?sandboxID={sandbox}", None, 200)],
        "GET /sandboxes": [(labels, None, 200)],
        "GET /sandboxes/metrics": [(f"?sandbox_ids={sandbox}", None, 200)],
        "POST /events/node/positions": [("", {"limit": 100}, 200), ("", {"limit": 100, "sandboxId": sandbox}, 200)],
        "POST /events/node/bodies": [("", {"positions": ids["positions"]}, 200)],
        "POST /events/node/webhooks": [("", None, 200)],
        "POST /events/webhooks": [("", _webhook_to(host), 201)],
        "POST /groups/pause": group,
        "POST /groups/resume": group,
        "POST /groups/kill": group,
        "POST /groups/members": group,
        "POST /volumes": [("", {"name": "a", "fromVolume": VOLUME}, 404), ("", {"name": "a", "image": snapshot}, 404)],
        "POST /templates/tags": [("", {"target": template, "tags": ["taken"]}, 404)],
        "DELETE /templates/tags": [("", {"name": template, "tags": ["default", "v2"]}, 404)],
        # These make or replace something of that name, which must be the caller's own.
        "POST /v3/templates": [("", {"name": template}, 202)],
        "POST /secrets": [("", {"name": ids["secret"], "value": "the stranger's"}, 201)],
        "POST /templates/imports": [(f"?name={snapshot}", None, 202)],
        "POST /templates/contexts": [(f"?name={snapshot}", None, 400)],
        "POST /templates/compose": [(f"?name=~{ids['team']}~{template}", None, 400)],
        # These would go on to ask a public registry for a name that could be an image's.
        "POST /templates/bases": [("", {"name": f"~{ids['team']}~{template}"}, 400)],
        "POST /templates/pulls": [("", {"image": f"~{ids['team']}~{template}", "ifMissing": True}, 400)],
    }


@dataclass
class Walk:
    host: object
    owner: str
    stranger: str
    """Both are keys."""
    ids: dict
    """The owner's, by the kinds in ABSENT, and its `team`."""
    metadata: dict
    """Of its sandboxes."""
    faults: list = field(default_factory=list)
    seen: set = field(default_factory=set)

    def ask(self, key, method, path, body=None):
        return self.host.api(method, path, body, headers={"X-API-Key": key})

    def run(self, *, creates=True):
        """Returns what was wrong. Without `creates`, on a host that starts no VM, a create may be denied instead."""
        paths = self.host.api("GET", "/openapi.json").json()["paths"]
        routes = {f"{method.upper()} {path}": each for path in paths for method, each in paths[path].items()}
        before, cases = self._owners_view(routes), _in_bodies_and_queries(self.host, self.ids, self.metadata)
        assert cases.keys() | BODIES.keys() <= routes.keys()
        # What makes things of the owner's names comes last, or the others would find those.
        for route in sorted(routes, key=lambda route: any(case[2] in (201, 202) for case in cases.get(route, ()))):
            access, (method, path) = routes[route].get("x-access"), route.split()
            if access is None:
                self.faults.append(f"{route} states no rule: give it access=")
            elif access in ("admin", "open"):
                named = self.ids["volume" if path.startswith("/volume") else "key"]
                url = re.sub(r"\{\w+\}", "self" if path.startswith("/nodes") else named, path)
                self._expect(route, url + QUERIES.get(path, ""), None, {403} if access == "admin" else {401, 403, 404})
            elif "{" in path:
                self._try_ids(route)
            elif method != "GET" and route not in cases:
                self.faults.append(f"{route} has no entry in the walk")
            else:
                for query, body, status in cases.get(route, []) + ([("", None, 200)] if method == "GET" else []):
                    self._expect(
                        route,
                        path + query,
                        body,
                        {status} if creates or "/sandboxes" not in path or method == "GET" else {403},
                    )
        for path in ("/metrics", "/plugins/prove/agent"):
            self._expect(f"GET {path}", path, None, {403})
        self.ask(self.stranger, "DELETE", f"/secrets/{self.ids['secret']}").raise_for_status()
        after = self._owners_view(routes)
        return self.faults + [
            f"{url} has changed: {before[url]} to {after[url]}" for url in before if before[url] != after[url]
        ]

    def _urls(self, path, ids):
        kinds = next((kinds for start, kinds in KINDS_OF_ID.items() if re.match(start, path)), ())
        rest = {"build": ids["build"], "hash": HASH}
        return [(path + QUERIES.get(path, "")).format(id=ids[kind], **rest) for kind in kinds]

    def _try_ids(self, route):
        """The answer must be the one for ids that nobody has."""
        (method, path), body = route.split(), BODIES.get(route)
        if not (urls := self._urls(path, self.ids)):
            self.faults.append(f"{route} has an id of a kind that the walk does not know")
        for url, absent in zip(urls, self._urls(path, ABSENT), strict=True):
            if "{hash}" in path:
                if self._expect(route, url, body, {201}).json()["present"]:
                    self.faults.append(f"{route} finds the owner's upload")
                continue
            text = self._expect(route, url, body, {404}).text
            for kind, made_up in ABSENT.items():
                text = text.replace(self.ids[kind], made_up)
            if text != self.ask(self.stranger, method, absent, body).text:
                self.faults.append(f"{method} {url} tells the stranger that it exists: {text}")

    def _expect(self, route, url, body, statuses):
        reply = self.ask(self.stranger, method := route.split()[0], url, body)
        if reply.status_code not in statuses:
            self.faults.append(f"{method} {url} with {body} gave {reply.status_code}: {reply.text[:300]}")
        sent = f"{url} {body}" if reply.status_code != 200 else ""  # a refusal may quote it, but a list may not
        marks = [*(self.ids[kind] for kind in ABSENT), *map(str, self.ids["positions"])]
        if told := [mark for mark in marks if mark in reply.text and mark not in sent]:
            self.faults.append(f"{method} {url} names {told}: {reply.text[:300]}")
        if "did you mean" in reply.text:
            self.faults.append(f"{method} {url} suggests a name: {reply.text[:300]}")
        return reply

    def _owners_view(self, routes):
        """Its lists, and each thing that it has. So it also shows that the ids are real."""
        lists = [
            route[4:]
            for route, each in routes.items()
            if route[:4] == "GET " and "{" not in route and each.get("x-access") == "team"
        ]
        things = "/sandboxes/{sandbox}", "/sandboxes/{ended}/ending", "/snapshots/{snapshot}", "/secrets/{secret_id}"
        things += "/templates/{template}/tags", "/templates/{template}/builds/{build}/status"
        view = {
            url: self.ask(self.owner, "GET", url) for url in (*lists, *(each.format(**self.ids) for each in things))
        }
        text = "".join(reply.text for reply in view.values())
        assert [url for url in view if view[url].status_code != 200 and url not in lists] == []
        assert [kind for kind in ABSENT if self.ids[kind] not in text] == []
        assert self.ask(self.owner, "GET", f"/templates/{self.ids['template']}/files/{HASH}").json()["present"]
        # Uploads to a store, and garbage collection, go on meanwhile.
        return {
            url: re.sub(r'"(stored|freeableBytes|stored_bytes)": ?\w+', "", reply.text) for url, reply in view.items()
        }


def new_key(host, team):
    return host.api("POST", "/api-keys", {"team": team}).raise_for_status().json()


def add_small_things(host, key, template):
    """An upload, a secret, a webhook and a volume. Returns their ids, and where the team's events are on that node."""
    headers = {"X-API-Key": key}
    link = host.api("GET", f"/templates/{template}/files/{HASH}", headers=headers).raise_for_status().json()["url"]
    host.api("PUT", link[link.index("/uploads/") :], content=b"private", headers={}).raise_for_status()
    secret = host.api("POST", "/secrets", {"name": "owners-secret", "value": "x"}, headers=headers).raise_for_status()
    webhook = host.api("POST", "/events/webhooks", _webhook_to(host), headers=headers).raise_for_status().json()
    volume = host.api("POST", "/volumes", {"name": VOLUME, "sizeMB": 16}, headers=headers).raise_for_status().json()
    positions = host.api("POST", "/events/node/positions", {"limit": 10}, headers=headers).json()
    assert positions
    return {
        "secret": "owners-secret",
        "secret_id": secret.json()["secretID"],
        "webhook": webhook["id"],
        "volume": volume["volumeID"],
        "positions": positions,
    }
