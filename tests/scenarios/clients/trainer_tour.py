"""All that the trainers' client adds, through one of its two classes. It is run under several releases of the SDK."""

import asyncio
import inspect
import sys
from importlib.metadata import version

import e2b

import agentenv_client
from agentenv_client import Change, Drive, RefusedError, RolloutError

release, name, memory_mib = sys.argv[1:]
assert release == version("e2b"), version("e2b")
Kind = getattr(agentenv_client, name)
GROUP = {"group": "a/b &%41="}
NOTE = "/home/user/note"


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def error_of(call):
    try:
        await done(call())
    except Exception as error:
        return error
    raise AssertionError("it did not fail")


async def main():
    def create():
        drives = [Drive("/scratch", read_only=False)]
        return Kind.create(timeout=900, metadata=GROUP, drives=drives, memory_mb=int(memory_mib), idempotency_key=key)

    key = f"{name.lower()}-{release.replace('.', '-')}"
    task = await done(create())
    assert isinstance(task, getattr(e2b, name))
    assert (await done(create())).sandbox_id == task.sandbox_id
    assert "/scratch" in await done(task.files.read("/proc/mounts"))
    await done(task.files.write(NOTE, "prepared"))
    prepared = await done(task.create_snapshot())
    (rollout,) = await done(task.fork(timeout=900))
    await done(rollout.files.write_files([{"path": path, "data": "changed"} for path in (NOTE, f"{NOTE}2")]))

    report = await done(Kind.pause_group(GROUP))
    assert (sorted(report.done), report.complete) == (sorted([task.sandbox_id, rollout.sandbox_id]), True)
    changes = [Change(NOTE, "modified"), Change(f"{NOTE}2", "added")]
    assert await done(rollout.changes(path="/home/user")) == changes
    assert await done(Kind.read_disk(rollout.sandbox_id, NOTE)) == b"changed"
    assert (NOTE, "file", 7) in [
        (each.path, each.type, each.size) for each in await done(rollout.list_disk("/home/user"))
    ]
    for path in ("/absent", "/home", f"{NOTE}/below"):  # a rollout decides what is at a path
        assert isinstance(error := await error_of(lambda: rollout.read_disk(path)), RolloutError), repr(error)  # noqa: B023

    grader = await done(rollout.grader([NOTE], template=prepared))
    assert (await done(grader.files.read(NOTE)), await done(grader.files.exists(f"{NOTE}2"))) == ("changed", False)
    await done(grader.kill())

    assert isinstance(await error_of(lambda: rollout.rollback("mistyped")), RefusedError)
    await done(rollout.rollback(prepared))
    await done(task.kill())
    assert (await done(Kind.resume_group(GROUP))).done == [rollout.sandbox_id]
    assert await done(rollout.files.read(NOTE)) == "prepared"
    assert (await done(rollout.ending()), await done(rollout.check_host())) == (None, None)

    assert (await done(Kind.kill_group(GROUP))).done == [rollout.sandbox_id]
    error = await error_of(lambda: rollout.files.read(NOTE))
    assert (isinstance(error, RolloutError), isinstance(error, e2b.TimeoutException)) == (True, True), repr(error)
    assert (error.ending.reason, error.ending) == ("killed", await done(rollout.ending()))
    assert [each.sandbox_id for each in await done(Kind.endings(GROUP))][:2] == [rollout.sandbox_id, task.sandbox_id]
    print("toured")


asyncio.run(main())
