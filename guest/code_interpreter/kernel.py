"""One Jupyter kernel's process, and the messages of the cell that it is running."""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.manager import AsyncKernelManager

Message = dict[str, Any]

START_TIMEOUT_S = 600
PYTHON_OPTIONS = [
    f"--ext={__package__}.extension",
    "--InteractiveShellApp.reraise_ipython_extension_failures=True",
    "--InteractiveShell.colors=nocolor",
    "--HistoryManager.enabled=False",
    "--PlainTextFormatter.max_seq_length=0",
]


class KernelDiedError(Exception):
    pass


class Kernel:
    def __init__(self, name: str, sockets: Path) -> None:
        """`name` is that of a kernel spec. Its sockets' paths start with `sockets`."""
        self._manager = AsyncKernelManager(
            kernel_name=name, transport="ipc", ip=str(sockets), connection_file=f"{sockets}.json"
        )
        self._stack = AsyncExitStack()
        self._messages = asyncio.Queue[Message | None]()
        self._cell_id: str | None = None
        self.has_exited = False

    @property
    def is_ipython(self) -> bool:
        return bool(self._manager.kernel_name == "python3")

    async def start(self, cwd: str, environment: Mapping[str, str]) -> None:
        async with AsyncExitStack() as undo:
            options = PYTHON_OPTIONS if self.is_ipython else []
            await self._manager.start_kernel(cwd=cwd, env=os.environ | dict(environment), extra_arguments=options)
            undo.push_async_callback(self._manager.shutdown_kernel, now=True)
            self._watch_process(undo)

            context = zmq.asyncio.Context()
            context.setsockopt(zmq.RCVHWM, 0)  # past this mark the kernel would drop output
            undo.callback(context.destroy, linger=0)
            self._client = self._manager.client(context=context)
            self._client.start_channels(stdin=False, hb=False, control=False)
            try:
                await self._client.wait_for_ready(START_TIMEOUT_S)
            except RuntimeError as error:
                raise KernelDiedError(f"the kernel did not start: {error}") from error
            for reading in (self._read_output(), self._discard_replies()):
                undo.callback(asyncio.create_task(reading).cancel)
            self._stack = undo.pop_all()

    async def stop(self) -> None:
        self._on_exit()
        await self._stack.aclose()

    async def interrupt(self) -> None:
        if not self.has_exited:
            await self._manager.interrupt_kernel()

    async def run(self, code: str, on_message: Callable[[Message], None], *, silent: bool, **metadata: object) -> None:
        """To the cell's end. Run one at a time. A silent cell is not counted, and has no result."""
        content = {"code": code, "silent": silent, "store_history": not silent, "user_expressions": {}}
        content |= {"allow_stdin": False, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata=metadata)
        self._cell_id = request["header"]["msg_id"]
        self._client.shell_channel.send(request)
        while message := await self._messages.get():
            if message["content"].get("execution_state") == "idle":
                return
            on_message(message)
        raise KernelDiedError("the kernel was restarted or has died, perhaps for lack of memory; its state is lost")

    def _watch_process(self, undo: AsyncExitStack) -> None:
        def notice() -> None:
            loop.remove_reader(pidfd)
            self._on_exit()

        loop, provisioner = asyncio.get_running_loop(), self._manager.provisioner
        with suppress(ProcessLookupError):  # then it never gets ready
            pidfd = os.pidfd_open(provisioner.pid)
            undo.callback(os.close, pidfd)
            loop.add_reader(pidfd, notice)
            undo.callback(loop.remove_reader, pidfd)

    def _on_exit(self) -> None:
        self.has_exited = True
        self._messages.put_nowait(None)

    async def _read_output(self) -> None:
        """What a thread prints after its cell has ended has no client, and is dropped."""
        while True:
            message = await self._client.get_iopub_msg()
            if self._cell_id and message["parent_header"].get("msg_id") == self._cell_id:
                self._messages.put_nowait(message)
                if message["content"].get("execution_state") == "idle":
                    self._cell_id = None

    async def _discard_replies(self) -> None:
        """The output says all that they do."""
        while True:
            await self._client.get_shell_msg()
