"""Teams on a host that runs VMs."""

from contextlib import contextmanager

from e2b import Sandbox

from tests.hosts.host import API_KEY
from tests.plugins.teams.walk import Walk, add_small_things, new_key

METADATA = {"run": "the-owners"}


class Team:
    def __init__(self, host, name):
        self.host, self.name, made = host, name, new_key(host, name)
        self.key, self.key_id = made["key"], made["id"]

    def api(self, method, path, body=None, *, through=None, headers=(), **options):
        return (through or self.host).api(
            method, path, body, headers={"X-API-Key": self.key, **dict(headers)}, **options
        )

    def create(self, template="base", **options):
        return Sandbox.create(template, **{"timeout": 3600} | options | self.host.sdk_options() | {"api_key": self.key})

    def finish(self, job):
        """Returns the job's last report."""
        path = f"/templates/{job['templateID']}/builds/{job['buildID']}/status"
        self.host.wait(lambda: self.api("GET", path).json()["status"] in ("ready", "error"), 120, "the job's end")
        return self.api("GET", path).json()

    def build(self, name, **recipe):
        job = self.api("POST", "/v3/templates", {"name": name}).raise_for_status().json()
        self.api("POST", f"/v2/templates/{name}/builds/{job['buildID']}", recipe).raise_for_status()
        return self.finish(job)

    def clear(self):
        """As the administrator does when a team leaves."""

        def call(method, path):
            return self.host.api(method, path, headers={"X-API-Key": API_KEY, "Agentenv-Team": self.name})

        for path, kind, name in (
            ("/v2/sandboxes", "sandboxes", "sandboxID"),
            ("/snapshots", "templates", "snapshotID"),
            ("/v2/templates", "templates", "templateID"),
            ("/secrets", "secrets", "secretID"),
            ("/volumes", "volumes", "volumeID"),
            ("/events/webhooks", "events/webhooks", "id"),
        ):
            for each in call("GET", path).json():
                call("DELETE", f"/{kind}/{each[name]}")  # which is refused for another team's public template
        call("DELETE", f"/api-keys/{self.key_id}").raise_for_status()


@contextmanager
def two_teams(host):
    red, blue = Team(host, "red"), Team(host, "blue")
    try:
        yield red, blue
    finally:
        red.clear()
        blue.clear()


def walk_of(owner, stranger, through, headers=()):
    """Gives the owner one of everything. `headers` are for its creates."""

    def create():
        body = {"templateID": "base", "timeout": 3600, "metadata": METADATA}
        return owner.api("POST", "/sandboxes", body, headers=headers).raise_for_status().json()["sandboxID"]

    ids = {"team": owner.name, "key": owner.key_id, "snapshot": "owners-snapshot", "template": "owners-template"}
    ids |= {"sandbox": create(), "ended": create()}
    owner.api("POST", f"/sandboxes/{ids['ended']}/snapshots", {"name": ids["snapshot"]}).raise_for_status()
    owner.api("DELETE", f"/sandboxes/{ids['ended']}").raise_for_status()
    ids["build"] = owner.build(ids["template"], fromTemplate="base")["buildID"]
    ids |= add_small_things(owner.host, owner.key, ids["template"])
    return Walk(through, owner.key, stranger.key, ids, METADATA)
