"""Copies of the released home, and an agent that runs on one."""

import socket
import subprocess
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from pydantic_core import to_jsonable_python

from tests.hosts.local import LocalHost, network_namespace
from tests.released import RECORDED

ARCHIVE = RECORDED / "home.tar.gz"
HERE = Path("/proc/self/cwd")
"""A home holds absolute paths. These start here, so they hold for any copy that is the working directory."""
STORE = HERE / "store"
ENDINGS_KEPT_S = 10**10

_FAILING_PLUGIN = {
    "failing.py": "from agentenv_host.plugin.hooks import hookimpl\n@hookimpl\ndef agentenv_review(): raise OSError\n",
    "failing-1.dist-info/METADATA": "Name: failing\nVersion: 1\n",
    "failing-1.dist-info/entry_points.txt": "[agentenv]\nfailing = failing\n",
}


def unpack(folder):
    """Gives the folder `home`, `store` and `etcd.json`."""
    subprocess.run(["tar", "-xzf", ARCHIVE, "-C", folder], check=True)


def plain(value):
    return to_jsonable_python(value, bytes_mode="hex")


def without_additions(found, expected):
    """`found` as JSON, less the fields that have been added since `expected` was recorded."""

    def pruned(found, expected):
        if isinstance(found, dict) and isinstance(expected, dict):
            return {key: pruned(found[key], expected[key]) for key in found if key in expected}
        if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
            return list(map(pruned, found, expected))
        return found

    return pruned(plain(found), expected)


@contextmanager
def agent_on_a_copy(folder):
    """It starts no VM. It has ended the home's running sandbox and seen a plugin fail, so every metric has a sample."""
    unpack(folder)
    for name, text in _FAILING_PLUGIN.items():
        (path := folder / "plugins" / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
    with ExitStack() as undo:
        host = LocalHost(folder, undo.enter_context(socket.create_server(("127.0.0.1", 0))), production=False)
        undo.enter_context(network_namespace(host.namespace))
        host.environment["PYTHONPATH"] = str(folder / "plugins")
        host.pool = {"slots": 0}
        undo.callback(host.stop_agent)
        with chdir(folder):
            host.reconfigure(folder={"path": str(STORE)}, sandboxes={"endings_kept_s": ENDINGS_KEPT_S})
        assert host.api("POST", "/sandboxes", {"templateID": "base"}).status_code == 403
        yield host
    assert not host.runtime.exists(), host.log()
