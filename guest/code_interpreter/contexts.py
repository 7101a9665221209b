"""Contexts: each is a kernel that keeps its variables, and runs one cell at a time."""

import asyncio
import os
import re
import shlex
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Mapping
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

from .kernel import Kernel, KernelDiedError, Message
from .outputs import Output, error_output, output_of

MAX_CONTEXTS = 256
TAKE_VARIABLES = "python", "bash"
"""The languages whose kernels we can give variables once they have started."""
ALIASES = {"js": "javascript", "ts": "typescript"}

Variables = Mapping[str, str]


class RefusedError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Context:
    def __init__(self, language: str, kernel_name: str, cwd: str, sockets: Path) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._kernel_name = kernel_name
        self._sockets = sockets
        self._kernel: Kernel | None = None
        self._environment: Variables = {}
        """The sandbox's variables, as the kernel has them."""
        self._running, self._starting = asyncio.Lock(), asyncio.Lock()
        self._cells: set[asyncio.Task[None]] = set()
        self._is_removed = False

    async def start(self, environment: Variables) -> Kernel:
        """Unless its kernel is alive."""
        async with self._starting:
            if self._is_removed:
                raise KernelDiedError("the context has been removed")
            if self._kernel and not self._kernel.has_exited:
                return self._kernel
            await self._stop()
            if not os.path.isdir(self.cwd):  # noqa: ASYNC240
                raise KernelDiedError(f"the kernel cannot start, since {self.cwd!r} is not a folder")
            kernel = Kernel(self._kernel_name, self._sockets / uuid.uuid4().hex)
            await kernel.start(self.cwd, environment)
            self._kernel, self._environment = kernel, environment
            return kernel

    async def restart(self) -> None:
        async with self._starting:
            await self._stop()
        await self.start(self._environment)

    async def remove(self) -> None:
        self._is_removed = True
        async with self._starting:
            await self._stop()

    async def _stop(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            await asyncio.shield(kernel.stop())

    async def warm_up(self) -> None:
        def check(message: Message) -> None:
            if message["msg_type"] == "error":
                raise KernelDiedError("\n".join(message["content"]["traceback"]))

        code = f"__import__('importlib').import_module('{__package__}.extension').warm_up()"
        await (await self.start({})).run(code, check, silent=True)

    def execute(self, code: str, environment: Variables, overrides: Variables) -> AsyncGenerator[Output, None]:
        """Closing it early interrupts the cell. `environment` is the sandbox's, and `overrides` are for this cell."""
        if overrides and self.language not in TAKE_VARIABLES:
            raise RefusedError("only python and bash take variables for one call; give them to the sandbox")
        if self.language == "bash" and (wrong := [name for name in overrides if not _is_shell_name(name)]):
            raise RefusedError(f"{wrong[0][:200]!r} cannot be the name of a variable in bash")
        return self._outputs(code, environment, overrides)

    async def _outputs(self, code: str, environment: Variables, overrides: Variables) -> AsyncGenerator[Output, None]:
        cell = _Cell(code, overrides)
        self._cells.add(task := asyncio.create_task(self._run(cell, environment)))
        task.add_done_callback(self._cells.discard)
        task.add_done_callback(lambda _: cell.outputs.put_nowait(None))
        try:
            while output := await cell.outputs.get():
                yield output
            task.result()
        finally:
            cell.is_abandoned.set()

    async def _run(self, cell: "_Cell", environment: Variables) -> None:
        async with self._running:
            try:
                if cell.is_abandoned.is_set():
                    return
                if self.language not in TAKE_VARIABLES and not self._environment:
                    await self._stop()  # it has run nothing, and was started by a call that has no token
                kernel = await self.start(environment)
                changed = dict(environment.items() - self._environment.items())
                self._environment = environment
                if self.language == "bash":
                    await _run_in_bash(kernel, cell, changed)
                else:
                    await cell.run(kernel, environment=changed, overrides=cell.overrides)
            except KernelDiedError as error:
                cell.outputs.put_nowait(error_output("KernelDied", str(error)))


class _Cell:
    def __init__(self, code: str, overrides: Variables) -> None:
        self._code, self.overrides = code, overrides
        self.outputs = asyncio.Queue[Output | None]()
        self.is_abandoned, self._has_begun = asyncio.Event(), asyncio.Event()

    async def run(self, kernel: Kernel, **metadata: object) -> None:
        interrupting = asyncio.create_task(self._interrupt_if_abandoned(kernel))
        try:
            await kernel.run(self._code, self._take, silent=False, **metadata)
        finally:
            interrupting.cancel()

    def _take(self, message: Message) -> None:
        if message["msg_type"] == "execute_input":
            self._has_begun.set()
        if not self.is_abandoned.is_set() and (output := output_of(message)):
            self.outputs.put_nowait(output)

    async def _interrupt_if_abandoned(self, kernel: Kernel) -> None:
        await self._has_begun.wait()  # until then the kernel ignores the signal
        await self.is_abandoned.wait()
        await kernel.interrupt()


async def _run_in_bash(kernel: Kernel, cell: _Cell, changed: Variables) -> None:
    async def quietly(commands: list[str]) -> None:
        if commands:
            await kernel.run("; ".join(commands), lambda _: None, silent=True)

    def export(variables: Variables) -> list[str]:
        # In escapes, since the kernel types the command into a terminal.
        escaped = {name: "".join(f"\\x{byte:02x}" for byte in value.encode()) for name, value in variables.items()}
        return [f"export {name}=$'{value}'" for name, value in escaped.items() if _is_shell_name(name)]

    names = shlex.join(cell.overrides)
    save = [f"__before=$(declare -p {names} 2>/dev/null)"] if names else []
    await quietly([*export(changed), *save, *export(cell.overrides)])
    await cell.run(kernel)
    await quietly([f"unset {names}", 'eval "$__before"', "unset __before"] if names else [])


def _is_shell_name(name: str) -> bool:
    return bool(re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name))


class Contexts:
    def __init__(self, sockets: Path, default_cwd: str) -> None:
        self._sockets = sockets
        self._default_cwd = default_cwd
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._making_default = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def __iter__(self) -> Iterator[Context]:
        return iter(self._by_id.values())

    def get(self, context_id: str) -> Context:
        if context_id not in self._by_id:
            raise RefusedError(f"there is no context {context_id[:100]!r}", 404)
        return self._by_id[context_id]

    async def default(self, language: str, environment: Variables) -> Context:
        language = _canonical(language)
        if language not in self._defaults:
            _kernel_name(language)
            async with self._making_default[language]:
                if language not in self._defaults:
                    self._defaults[language] = await self.create(language, None, environment)
        return self._defaults[language]

    async def create(self, language: str, cwd: str | None, environment: Variables) -> Context:
        language, cwd = _canonical(language), os.path.join(self._default_cwd, cwd) if cwd else self._default_cwd
        if len(self._by_id) >= MAX_CONTEXTS:
            raise RefusedError(f"a sandbox may have {MAX_CONTEXTS} contexts; remove some")
        context = Context(language, _kernel_name(language), cwd, self._sockets)
        try:
            await context.start(environment)
        except KernelDiedError as error:
            raise RefusedError(str(error)) from error
        self._by_id[context.id] = context
        return context

    async def remove(self, context_id: str) -> None:
        context = self.get(context_id)
        del self._by_id[context_id]
        if self._defaults.get(context.language) is context:
            del self._defaults[context.language]
        await context.remove()

    async def close(self) -> None:
        await asyncio.gather(*(context.remove() for context in self))


def _canonical(language: str) -> str:
    return ALIASES.get(language := language.strip().lower(), language)


def _kernel_name(language: str) -> str:
    """Looked up each time, since a sandbox may install a kernel."""
    specs = KernelSpecManager().get_all_specs()
    names = {each["spec"]["language"].lower(): name for name, each in specs.items()} | {"python": "python3"}
    if language not in names:
        raise RefusedError(f"there is no kernel for {language[:100]!r}; this sandbox has {', '.join(sorted(names))}")
    return str(names[language])
