"""What a sandbox adds to the SDK's, or does differently. Each serves both `Sandbox` and `AsyncSandbox`."""

import base64
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Unpack
from urllib.parse import quote, urlencode

import httpx
from e2b import FileNotFoundException, SnapshotInfo

from agentenv_client.agent import Agent, path_of, refusal_of
from agentenv_client.blame import Blame, by_status
from agentenv_client.creation import Settings, body_of, handle_of, without_none
from agentenv_client.errors import AgentenvError, PlatformError, RefusedError, RolloutError, also
from agentenv_client.methods import agent_of, blame_of, config_of, take_api_options
from agentenv_client.replies import Change, DiskEntry, Ending, GroupReport

MAX_READ_BYTES = 64 << 20
"""In one reply."""


def _new_key() -> str:
    return str(uuid.uuid4())


async def create(
    kind: type,
    /,
    template: str | None = None,
    timeout: int | None = None,  # noqa: ASYNC109
    metadata: Mapping[str, str] | None = None,
    envs: Mapping[str, str] | None = None,
    *,
    idempotency_key: str | None = None,
    **options: Any,
) -> Any:
    """Starts a sandbox, once however often the request is repeated. `options` are `Settings`, and those for the API."""
    config = config_of(kind, take_api_options(options))
    settings = options | {"timeout": timeout, "metadata": metadata, "envs": envs}
    body = body_of(settings) | {"templateID": template or "base"}
    reply = await _ask(agent_of(kind, config), "POST", "/v2/sandboxes", body, key=idempotency_key or _new_key())
    return handle_of(kind, reply.json(), config)


async def fork(
    sandbox: Any,
    timeout: int | None = None,  # noqa: ASYNC109
    count: int | None = None,
    *,
    idempotency_key: str | None = None,
) -> list[Any]:
    """A sandbox or an error for each child. A child's timeout is not its parent's, but 300 s unless it is given."""
    body = without_none({"timeout": timeout, "count": count})
    reply = await _ask_about(sandbox, "POST", "fork", body, key=idempotency_key or _new_key())
    return [
        handle_of(type(sandbox), child["sandbox"], sandbox.connection_config)
        if child.get("sandbox")
        else await blame_of(sandbox).of_api_call(refusal_of(status := child["error"]["code"], child["error"]), status)
        for child in reply.json()
    ]


async def create_snapshot(
    sandbox: Any,
    name: str | None = None,
    *,
    mode: Literal["full", "filesystem"] | None = None,
    idempotency_key: str | None = None,
) -> SnapshotInfo:
    """With the mode "filesystem" it keeps only the disks."""
    if mode not in (None, "full", "filesystem"):
        raise ValueError(f"the mode is 'full' or 'filesystem', not {mode!r}")
    body = without_none({"name": name or None, "memory": mode != "filesystem"})
    made = (await _ask_about(sandbox, "POST", "snapshots", body, key=idempotency_key or _new_key())).json()
    return SnapshotInfo(snapshot_id=made["snapshotID"], names=made.get("names") or [])


async def rollback(sandbox: Any, snapshot: str | SnapshotInfo, *, memory: bool = True) -> None:
    """Puts it back to a snapshot or a template. This handle goes on working."""
    await _ask_about(sandbox, "POST", "rollback", {"snapshotID": _id_of(snapshot), "memory": memory})


async def changes(sandbox: Any, *, since: str | SnapshotInfo | None = None, path: str | None = None) -> list[Change]:
    """On its root disk, as the host reads it: by default since it started, and everywhere."""
    query = without_none({"since": _id_of(since), "path": path})
    return list(map(Change.of, (await _ask_about(sandbox, "GET", "changes", query=query)).json()))


async def list_disk(sandbox: Any, path: str) -> list[DiskEntry]:
    """A folder of its root disk, as the host reads it. A paused sandbox stays paused."""
    return list(map(DiskEntry.of, (await _ask_disk(sandbox, "entries", path)).json()))


async def read_disk(sandbox: Any, path: str, *, max_bytes: int = MAX_READ_BYTES) -> bytes:
    """A file of its root disk, as the host reads it. A paused sandbox stays paused."""
    content = bytearray()
    while len(content) <= max_bytes:
        length = min(max_bytes + 1 - len(content), MAX_READ_BYTES)
        content += (piece := (await _ask_disk(sandbox, "file", path, offset=len(content), length=length)).content)
        if len(piece) < length:
            return bytes(content)
    raise RolloutError(f"{path!r} has more than {max_bytes} bytes")


async def grader(
    sandbox: Any,
    paths: Sequence[str] | None = None,
    *,
    mount_path: str | None = None,
    template: str | SnapshotInfo | None = None,
    idempotency_key: str | None = None,
    **settings: Unpack[Settings],
) -> Any:
    """A fresh sandbox of the task's template, with only these paths of the rollout's disk, or that disk mounted."""
    if isinstance(paths, str):
        raise TypeError("paths is a list of paths")
    sources = {"paths": paths and list(paths), "mountPath": mount_path, "templateID": _id_of(template)}
    body, blame = body_of(settings) | without_none(sources), blame_of(sandbox)
    made = (await _ask_about(sandbox, "POST", "grade", body, key=idempotency_key or _new_key())).json()
    try:
        await blame.check()  # the disk may lack what the rollout wrote
    except PlatformError:
        with suppress(AgentenvError):  # it also has its timeout
            await blame.agent.call("DELETE", path_of("sandboxes", made["sandboxID"]))
        raise
    return handle_of(type(sandbox), made, sandbox.connection_config)


async def check_host(sandbox: Any) -> None:
    """Raises PlatformError if the host has failed it so far, whether or not it has ended."""
    await blame_of(sandbox).check()


async def ending(sandbox: Any) -> Ending | None:
    """Why it ended, or None if it has not."""
    try:
        return Ending.of(await blame_of(sandbox).agent.call("GET", path_of("sandboxes", sandbox.sandbox_id, "ending")))
    except RefusedError as error:
        if error.status == 409:
            return None
        raise by_status(error, error.status) from None


async def leave(sandbox: Any, _: object, error: BaseException | None, __: object) -> None:
    """Kills it. What the block has computed is void if the host had failed it, so that raises PlatformError."""
    blame, has_outcome = blame_of(sandbox), error is None or isinstance(error, RolloutError)
    try:
        try:
            await blame.agent.call("DELETE", path_of("sandboxes", sandbox.sandbox_id))
        except RefusedError as refusal:
            if refusal.status != 404:
                raise by_status(refusal, refusal.status) from None
        await blame.check()
    except PlatformError:
        if has_outcome:
            raise


async def endings(kind: type, /, metadata: Mapping[str, str] | None = None, **api_options: Any) -> list[Ending]:
    """Of all that have ended and have this metadata, latest first."""
    agent, found = agent_of(kind, config_of(kind, api_options)), list[Ending]()
    pairs = urlencode({quote(name): quote(value) for name, value in (metadata or {}).items()})
    query = without_none({"metadata": pairs or None, "limit": 1000})
    while True:
        reply = await _ask(agent, "GET", "/endings", query=query)
        found += map(Ending.of, reply.json())
        if not (token := reply.headers.get("X-Next-Token")):
            return found
        query["nextToken"] = token


async def pause_group(
    kind: type, /, metadata: Mapping[str, str], *, memory: bool = True, **options: Any
) -> GroupReport:
    """Pauses all that have this metadata."""
    return await _on_group(kind, "pause", {"metadata": dict(metadata), "memory": memory}, options)


async def resume_group(
    kind: type,
    /,
    metadata: Mapping[str, str],
    *,
    timeout: int | None = None,  # noqa: ASYNC109
    **options: Any,
) -> GroupReport:
    """Resumes all that have this metadata, for 300 s unless `timeout` is given. Their handles work again."""
    return await _on_group(kind, "resume", without_none({"metadata": dict(metadata), "timeout": timeout}), options)


async def kill_group(kind: type, /, metadata: Mapping[str, str], **options: Any) -> GroupReport:
    """Kills all that have this metadata."""
    return await _on_group(kind, "kill", {"metadata": dict(metadata)}, options)


async def _on_group(kind: type, action: str, body: object, api_options: dict[str, Any]) -> GroupReport:
    agent = agent_of(kind, config_of(kind, api_options))
    reply = (await _ask(agent, "POST", f"/groups/{action}", body)).json()
    unanswered = {node["nodeID"]: node["error"]["message"] for node in reply["unansweredNodes"]}
    report = GroupReport([], [], {}, unanswered)
    for member in reply["sandboxes"]:
        sandbox_id = member["sandboxID"]
        if error := member.get("error"):
            refusal = refusal_of(error["code"], error)
            report.failed[sandbox_id] = await Blame(agent, sandbox_id).of_api_call(refusal, refusal.status)
        else:
            (report.done if member["outcome"] == "done" else report.unchanged).append(sandbox_id)
    return report


async def _ask(agent: Agent, method: str, path: str, body: object = None, **options: Any) -> httpx.Response:
    try:
        return await agent.request(method, path, body, **options)
    except RefusedError as error:
        raise by_status(error, error.status) from None


async def _ask_about(sandbox: Any, method: str, route: str, body: object = None, **options: Any) -> httpx.Response:
    blame = blame_of(sandbox)
    try:
        return await blame.agent.request(method, f"{path_of('sandboxes', sandbox.sandbox_id)}/{route}", body, **options)
    except RefusedError as error:
        raise await blame.of_api_call(error, error.status) from None


async def _ask_disk(sandbox: Any, route: str, path: str, **query: int) -> httpx.Response:
    exact = base64.b64encode(path.encode(errors="surrogateescape")).decode()
    try:
        return await _ask_about(sandbox, "GET", f"disk/{route}", query={"pathBase64": exact, **query})
    except RefusedError as error:
        # The rollout decides what is at a path. The same statuses also stand for a bad request or a missing route.
        if error.status == 404 and str(error).startswith("its root disk has no "):
            raise also(RolloutError, FileNotFoundException(str(error))) from None
        if error.status == 400 and str(error).endswith(" is not a regular file"):
            raise RolloutError(str(error)) from None
        raise


def _id_of(snapshot: str | SnapshotInfo | None) -> str | None:
    return snapshot.snapshot_id if isinstance(snapshot, SnapshotInfo) else snapshot
