"""Every kind of call that RL frameworks make. It is run under several releases of the Python SDK."""

import asyncio
import sys
from importlib.metadata import version

from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, TimeoutException

assert sys.argv[1] in ("newest", version("e2b")), version("e2b")

sandbox = Sandbox.create(metadata={"tour": "a/b c"}, envs={"WORD": "hello"})
assert sandbox.commands.run("echo $WORD; id -un", user="root").stdout == "hello\nroot\n"
assert [found.sandbox_id for found in Sandbox.list(SandboxQuery(metadata={"tour": "a/b c"})).next_items()] == [
    sandbox.sandbox_id
]
sandbox.set_timeout(900)

assert sandbox.files.make_dir("folder")
watch = sandbox.files.watch_dir("folder")
sandbox.files.write_files([{"path": "folder/a", "data": "text"}, {"path": "folder/b", "data": b"\0\xff"}])
assert {event.name for event in watch.get_new_events()} == {"a", "b"}
sandbox.files.rename("folder/a", "folder/c")
assert [(entry.name, entry.size) for entry in sandbox.files.list("folder")] == [("b", 2), ("c", 4)]

terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=80)), []
sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
terminal.wait(on_pty=screen.append)
assert b"30 100" in b"".join(screen)

(metrics,) = sandbox.get_metrics()
assert 0 < metrics.mem_used < metrics.mem_total <= 512 << 20
assert metrics.disk_total - metrics.disk_used >= 10 << 30

sandbox.pause()
assert not sandbox.is_running()
(child,) = sandbox.connect().fork()


async def read_in_the_child():
    async with await AsyncSandbox.connect(child.sandbox_id) as connected:
        return await connected.files.read("folder/c")


assert asyncio.run(read_in_the_child()) == "text"

sleeper = sandbox.commands.run("sleep 600", background=True)
assert sandbox.kill()
try:
    sleeper.wait()
except TimeoutException as error:
    print("ended:", error)
