"""Short ways to ask a cluster something."""

from e2b import Sandbox

from tests.hosts.host import API_KEY
from tests.hosts.keeper import Keeper

HERE = {"Agentenv-Node": "self"}


def create_on(node, template="base", **options):
    return through(node, node.create(template, api_headers=HERE, **options))


def through(node, sandbox, **options):
    """A handle whose every call goes to `node`."""
    return Sandbox.connect(sandbox.sandbox_id, timeout=3600, **node.sdk_options(), **options)


def kept_on(node, memory_kib=256):
    sandbox = create_on(node)
    keeper = Keeper.start(node, sandbox)
    keeper.grow(memory_kib, 256)
    return sandbox, keeper


def verify(keeper, node, sandbox_id=None):
    (copy := keeper.copy(sandbox_id)).host = node
    copy.verify()


def described(node, sandbox, wait_s=0):
    path = f"/sandboxes/{sandbox.sandbox_id}?waitForStored={wait_s * node.scale}"
    return node.api("GET", path).raise_for_status().json()


def pause_and_store(node, sandbox):
    node.agentenv("pause", "--stored-within", str(round(100 * node.scale)), sandbox.sandbox_id)


def resume_on(node, sandbox, action="resume"):
    path = f"/sandboxes/{sandbox.sandbox_id}/{action}"
    return node.api("POST", path, {"timeout": 3600}, headers={"X-API-Key": API_KEY, **HERE})
