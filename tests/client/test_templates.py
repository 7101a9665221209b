"""What the client asks of an agent, which here is a stand-in that notes it."""

import asyncio
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from agentenv_client import leased_sandbox
from agentenv_client.agent import Agent
from agentenv_client.batch import Outcome, prepare_all
from agentenv_client.errors import AgentenvError, BuildError
from agentenv_client.leased_sandbox import LeasedSandbox
from agentenv_client.templates import Size, Templates, context_digest


class StandIn:
    def __init__(self):
        self.jobs, self.made, self.log, self.others = [], {}, [], asyncio.Queue()
        self.refusals, self.failure = [], None

    async def handle(self, request):
        if request.path.startswith("/sandboxes/"):
            self.others.put_nowait(f"{request.method} {request.path}")
            return web.json_response({"message": "gone"}, status=404)
        if request.method == "POST":
            body = await request.read()
            if self.refusals:
                return web.json_response({"message": "no"}, status=self.refusals.pop(), headers={"Retry-After": "0"})
            self.jobs.append({**request.query, "body": body} if request.query else await request.json())
            return web.json_response(
                {"templateID": self.jobs[-1].get("name") or self.jobs[-1]["image"], "buildID": "1"}
            )
        if request.path.endswith("/status"):
            if not self.failure:
                self.made[request.path.split("/")[2]] = {"source": None, "residence": "local"}
            status = {"status": "error", "reason": {"message": self.failure}} if self.failure else {"status": "ready"}
            return web.json_response(status | {"logs": ["a step"][int(request.query["logsOffset"]) :]})
        made = self.made.get(request.path.removeprefix("/v2/templates/"))
        return web.json_response(made or {"message": "absent"}, status=200 if made else 404)


@pytest.fixture
def host():
    return StandIn()


@pytest.fixture
async def templates(host):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", host.handle)
    async with TestServer(app) as server:
        yield Templates(Agent(f"http://127.0.0.1:{server.port}", "key"), host.log.append, Size(2, 1024))


@pytest.fixture
def context(tmp_path):
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text("FROM image\n")
    (context / "link").symlink_to("here")
    return context


def test_a_digest_depends_on_all_that_a_build_can_see_and_on_nothing_else(context, tmp_path):
    digests = [context_digest(context, 1)]
    copy = shutil.copytree(context, tmp_path / "elsewhere", symlinks=True)
    os.utime(copy / "Dockerfile", (0, 0))
    assert context_digest(copy, 1) == digests[0] != context_digest(copy, 2)
    for change in (
        lambda: (context / "Dockerfile").write_text("FROM other\n"),
        lambda: (context / "Dockerfile").chmod(0o700),
        (context / "empty").mkdir,
        lambda: (context / "empty").rename(context / "renamed"),
        lambda: ((context / "link").unlink(), (context / "link").symlink_to("there")),
    ):
        change()
        assert context_digest(context, 1) not in digests
        digests.append(context_digest(context, 1))


async def test_trials_that_start_together_build_once_and_later_ones_not_at_all(host, templates, context):
    (name,) = set(await asyncio.gather(*(templates.of_context(context) for _ in range(8))))
    assert await replace(templates, build_size=Size(1, 512), free_disk_mib=1024).of_context(context) == name
    (job,) = host.jobs
    assert (job["name"], job["cpuCount"], job["memoryMB"], host.log) == (name, "2", "1024", ["a step"])


async def test_forcing_builds_afresh_but_once_for_all_trials(host, templates, context):
    await templates.of_context(context)
    await asyncio.gather(*(replace(templates, force=True).of_context(context) for _ in range(3)))
    assert [job["force"] for job in host.jobs] == ["false", "true"]


async def test_an_image_is_pulled_unless_it_is_here_and_is_built_on_for_a_larger_disk(host, templates):
    host.made["evicted:1"] = {"source": "evicted@sha256:0", "residence": "evicted"}
    for image in ("new:1", "new:1", "evicted:1"):
        assert await templates.of_image(image) == image
    assert host.jobs == [{"image": image, "ifMissing": True} for image in ("new:1", "evicted:1")]

    roomy = replace(templates, free_disk_mib=30_000)
    assert await roomy.of_image("new:1") == host.jobs[-1]["name"]
    assert (host.jobs[-1]["minFreeDiskMb"], b"FROM new:1\n" in host.jobs[-1]["body"]) == ("30000", True)
    with pytest.raises(BuildError, match="not the name of an image"):
        await roomy.of_image("new:1\nRUN true")


async def test_a_full_host_is_waited_for_and_gets_the_whole_context_again(host, templates, context):
    host.refusals = [429, 503]
    await templates.of_context(context)
    assert (host.refusals, b"FROM image\n" in host.jobs[0]["body"]) == ([], True)


async def test_a_failure_says_why_and_is_not_remembered(host, templates, context):
    host.refusals, host.failure = [400], "exit status 3"
    for reason in ("no", "exit status 3"):
        with pytest.raises(BuildError, match=f"^{reason}$"):
            await templates.of_context(context)
    host.failure = None
    assert await templates.of_context(context) in host.made


async def test_a_lease_is_renewed_despite_errors_until_the_kill(host, templates, sandbox, monkeypatch):
    monkeypatch.setattr(leased_sandbox, "RENEWAL_INTERVAL_S", 0.01)
    leased = LeasedSandbox(templates.agent, sandbox)
    assert [await host.others.get() for _ in range(2)] == ["POST /sandboxes/sbx1/timeout"] * 2
    await leased.kill()
    assert "DELETE /sandboxes/sbx1" in [host.others.get_nowait() for _ in range(host.others.qsize())]
    assert not any("renew" in repr(task) for task in asyncio.all_tasks() - {asyncio.current_task()})


def test_without_an_address_nothing_is_guessed(monkeypatch):
    monkeypatch.delenv("AGENTENV_URL", raising=False)
    with pytest.raises(AgentenvError, match="agentenv env"):
        Agent.from_environment()


async def test_a_batch_keeps_to_its_width_and_goes_on_past_failures():
    running, widths, said = set(), [], []

    async def work(name):
        running.add(name)
        await asyncio.sleep(0)
        widths.append(len(running))
        running.remove(name)
        if name == "b":
            raise ValueError("two\n  lines")
        return [name.upper()]

    outcomes = await prepare_all({name: partial(work, name) for name in "abcd"}, 2, said.append)
    assert outcomes == [Outcome("a", ["A"]), Outcome("b", [], "two lines"), Outcome("c", ["C"]), Outcome("d", ["D"])]
    assert (max(widths), said[1].startswith("[2/4] b: failed")) == (2, True)
