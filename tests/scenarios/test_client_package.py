"""The package in client/, without Harbor."""

import asyncio
import hashlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from agentenv_client import commands, copying
from agentenv_client.agent import Agent
from agentenv_client.commands import Command
from agentenv_client.errors import BuildError
from agentenv_client.leased_sandbox import LeasedSandbox, Network
from agentenv_client.templates import Size, Templates
from tests.hosts.host import API_KEY
from tests.images import stock

pytestmark = pytest.mark.portable


@pytest.fixture
async def url():
    async def serve(request):
        return web.Response(text="fetched")

    (app := web.Application()).router.add_get("/file", serve)
    async with TestServer(app) as server:
        yield server.make_url("/file")


async def test_the_agent_builds_a_folders_dockerfile_and_a_sandbox_of_it_is_used(host, registry, url, tmp_path):
    image = registry.publish("small:1", stock.busybox())
    (context := tmp_path / "context").mkdir()
    add = f"ADD --checksum=sha256:{hashlib.sha256(b'fetched').hexdigest()} {url} /app/"
    (context / "Dockerfile").write_text(f"FROM {image}\nARG WHERE=/app\nCOPY . $WHERE/\n{add}\n")
    (context / ".dockerignore").write_text("Dockerfile\n.dockerignore\n")
    (context / "run").write_text('#!/bin/sh\necho "$PWD $1 $A" >/app/said\n')
    (context / "run").chmod(0o4755)
    agent, size = Agent(host.url, API_KEY), Size(1, host.memory_mib)
    with pytest.raises(BuildError, match="not a public address"):
        await Templates(agent, print, size).of_context(context)
    templates = Templates(agent, print, size, allow_private_urls=True)
    (name,) = set(await asyncio.gather(*(templates.of_context(context) for _ in range(3))))
    assert len(host.api("GET", f"/templates/{name}/builds").json()) == 1

    sandbox = await LeasedSandbox.create(agent, name, size, network=Network(()), environment={"A": "2"}, metadata={})
    workdir = await commands.docker_workdir(sandbox.sdk)
    done = await commands.run(sandbox.sdk, Command(["sh", "-c", "/app/run 1; stat -c %a /app/run"], cwd=workdir))
    assert done.stdout == "4755\n"
    await copying.download(sandbox.sdk, "/app", str(tmp_path))
    assert sorted(path.name for path in (tmp_path / "app").iterdir()) == ["file", "run", "said"]
    assert [(tmp_path / "app" / name).read_text() for name in ("file", "said")] == ["fetched", "/ 1 2\n"]

    def denied():
        return host.api("GET", f"/sandboxes/{sandbox.sdk.sandbox_id}").json()["network"]["denyOut"]

    assert denied() == ["0.0.0.0/0"]
    await sandbox.set_network(Network())
    assert denied() == []
    await sandbox.kill()
    assert host.states() == {}
