"""Uses the cluster with nothing but the page's variables. The arguments are a function's name, and its own."""

import os
import sys
from pathlib import Path

import httpx
from e2b import Sandbox
from websockets.sync.client import connect

API = f"https://api.{os.environ['E2B_DOMAIN']}"


def create_on(node_id):
    sandbox = Sandbox.create("base", timeout=3600, api_headers={"Agentenv-Node": node_id})
    sandbox.files.write("/dev/shm/note", "in memory")
    print(sandbox.sandbox_id)


def read(sandbox_id):
    """Through the proxy alone."""
    headers = {"X-API-Key": os.environ["E2B_API_KEY"]}
    described = httpx.get(f"{API}/sandboxes/{sandbox_id}", headers=headers, timeout=None).raise_for_status().json()
    url = f"https://49983-{sandbox_id}.{os.environ['E2B_DOMAIN']}/files?path=/dev/shm/note"
    assert httpx.get(url, headers={"X-Access-Token": described["envdAccessToken"]}, timeout=None).text == "in memory"


def resume_and_kill(sandbox_id):
    sandbox = Sandbox.connect(sandbox_id)
    assert sandbox.files.read("/dev/shm/note") == "in memory"
    sandbox.kill()


def streams():
    """Opens them, says so, and uses them again once it has read a line."""
    sandbox, data = Sandbox.create("base", timeout=3600), os.urandom(2 << 20)
    sandbox.files.write("/home/user/data", data)
    assert httpx.get(sandbox.download_url("/home/user/data"), timeout=None).content == data
    sandbox.files.write("/home/user/keeper.py", (Path(__file__).parents[1] / "hosts/keeper_in_guest.py").read_text())
    sandbox.commands.run("python3 -IS keeper.py", timeout=0)
    command = sandbox.commands.run("read -r line; echo $line", background=True, stdin=True, timeout=0)
    with connect(f"wss://{sandbox.get_host(8000)}/websocket", ping_interval=None, open_timeout=None) as websocket:
        assert websocket.recv() == "hi"
        print(sandbox.sandbox_id, flush=True)
        input()
        websocket.send("still here")
        assert websocket.recv() == "still here"
    command.send_stdin("so am I\n")
    assert command.wait().stdout == "so am I\n"
    sandbox.kill()


globals()[sys.argv[1]](*sys.argv[2:])
