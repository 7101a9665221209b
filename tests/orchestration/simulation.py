"""Runs the real agent, with its real database, on in-memory providers and in virtual time.

Tests are synchronous: the agent runs only inside this class's methods. Each start of it gets a new event loop.
"""

import asyncio
import logging
import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from agentenv_host.agent.wiring import open_agent
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.manifest import Defaults, Manifest
from agentenv_host.plugin.templates import BASE, DEFAULT_TAG, Template
from agentenv_host.sandboxes.records import Record
from agentenv_host.state.config import load_config
from agentenv_host.vm.guest_files import VERSION_FILE
from agentenv_host.vm.slots import unit_of
from tests.orchestration.in_memory.blocks import BLOCKS_PER_MIB, Image
from tests.orchestration.in_memory.guest import FIRST_KERNEL, KERNEL
from tests.orchestration.in_memory.plugin import InMemoryPlugin
from tests.orchestration.in_memory.state import HostState
from tests.orchestration.in_memory.storage import InMemoryStorage
from tests.orchestration.seams import redirect_core
from tests.orchestration.virtual_time import Clock, VirtualLoop, use_virtual_time

PARALLEL_STARTS = 2
PATIENCE_S = 600
CONFIG = f"sandboxes.parallel_starts = {PARALLEL_STARTS}\npool.slots = 0\ntemplates.own_capture_after = 0\n"


class CrashedError(Exception):
    """The agent has died of an injected fault. `restart` brings it back."""


@contextmanager
def simulation(*plugins):
    """A host with the template `base`, a running agent, and no pool, captures or captures in the background.

    Its home is on a tmpfs, where fsync is free.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        sim = Simulation(folder, stack.enter_context(pytest.MonkeyPatch.context()), plugins)
        logging.getLogger("agentenv_host").addHandler(handler := _Tracebacks(sim))
        stack.callback(logging.getLogger("agentenv_host").removeHandler, handler)
        stack.callback(sim.host.power_off)
        stack.callback(sim.crash)
        sim.start()
        sim.database = stack.enter_context(closing(sqlite3.connect(folder / "home/state.db")))
        sim.install_guest(KERNEL)
        sim.add_image(BASE)
        yield sim


class _Tracebacks(logging.Handler):
    """The agent logs a traceback only for what it takes to be a bug."""

    def __init__(self, sim):
        super().__init__()
        self._sim = sim

    def emit(self, record):
        if record.exc_info:
            self._sim.note_bug(self.format(record))


class Simulation:
    def __init__(self, folder, monkeypatch, plugins):
        self.host, self.clock = HostState(), Clock()
        self.calls, self.storage, self.plugin = self.host.calls, InMemoryStorage(self.host), InMemoryPlugin(self.host)
        self._runtime_root = folder / "run"
        use_virtual_time(monkeypatch, self.clock)
        redirect_core(monkeypatch, self.host, self._runtime_root)
        (folder / "config.toml").write_text(CONFIG)
        self._plugins = PluginManager([self.plugin, *plugins])
        environment = {"AGENTENV_CONFIG": f"{folder}/config.toml", "AGENTENV_HOME": f"{folder}/home"}
        self.config = load_config(self._plugins.settings(), environment)
        self.agent = self._loop = None
        self._transitions = []
        self._bugs = []

    def configure(self, table, **settings):
        self.config.tables[table] = self.config.tables[table].model_copy(update=settings)

    def install_guest(self, kernel):
        digest = "first" if kernel == FIRST_KERNEL else "latest"
        (folder := self.agent.guests.folder / digest).mkdir(parents=True)
        (folder / "kernel").write_text(kernel)
        if kernel != FIRST_KERNEL:
            (folder / VERSION_FILE).touch()
        self.run(self.agent.guests.replace, digest, self.storage.store(f"{digest} tools", Image(1, {})))

    def add_image(self, name, first_value=None, **fields):
        """A template of 1 MiB. By default its disk begins with a value that no other has."""

        async def add():
            async with self.agent.catalog.lease() as lease:
                disk = Image.of_values(BLOCKS_PER_MIB, {0: first_value or next(self.host.numbers) << 40})
                manifest = Manifest(
                    layer_format=self.storage.layer_format,
                    size=self.config.sandboxes.size(),
                    disk_mib=disk.mib,
                    defaults=Defaults(user="user"),
                    image=(self.storage.store(await lease.new_layer_id(), disk),),
                )
                image = await lease.add(lambda _: manifest.changed(**fields))
                await self.agent.names.assign(Template(name, DEFAULT_TAG, image.id, recipe=name))

        self.run(add)

    def prepare(self, name=BASE, *, own_capture=False):
        """As `agentenv template prepare`."""

        async def prepare():
            async with self.agent.catalog.lease() as lease:
                _, image = await self.agent.resolver.find(name, lease)
                await (self.agent.warm.of if own_capture else self.agent.warm.prepare)(
                    image, image.manifest.size, lease
                )

        self.run(prepare)

    # The agent's life.

    def start(self, set_up=None):
        async def serve():
            async with open_agent(self.config, self._plugins, set_up=set_up) as self.agent:
                started.set_result(None)
                await self._stopping

        self._loop = loop = VirtualLoop(self.clock)
        loop.set_exception_handler(lambda _, context: loop is self._loop and self.note_bug(repr(context)))
        started, self._stopping, self._died = (loop.create_future() for _ in range(3))
        self.calls.agent_is_dead, self.calls.on_crash = False, self._on_crash
        self._serving = loop.create_task(serve())
        self._run_until(started, self._serving)
        if self._serving.done():
            self.crash()
            self._serving.result()

    def stop(self):
        """As on SIGTERM."""
        self._stopping.set_result(None)
        self.finish(self._serving)
        self.wait(0.001)
        assert not self.host.handles, "the agent has left connections open"
        self.crash()

    def crash(self):
        """As on SIGKILL."""
        if not self._loop:
            return
        self.calls.crash()
        while asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.sleep(1e-6))  # a task that has not begun cannot unwind
            for task in asyncio.all_tasks(self._loop):
                task.cancel()
        self._loop.close()
        self.host.handles.clear()
        self.agent = self._loop = None

    def restart(self):
        """After a crash, unless it has been stopped."""
        self.crash()
        self.start()

    def reboot(self):
        self.crash()
        self.host.power_off()
        shutil.rmtree(self._runtime_root)
        self.start()

    def _on_crash(self):
        self._collect_transitions()
        self._died.set_result(None)

    # Running it.

    def begin(self, function, *arguments, **options):
        async def call():
            return await function(*arguments, **options)

        return self._loop.create_task(call())

    def finish(self, task):
        self._run_until(task)
        return task.result()

    def run(self, function, *arguments, **options):
        return self.finish(self.begin(function, *arguments, **options))

    def do(self, operation):
        return self.run(operation.run, self.agent)

    def wait(self, seconds):
        self._run_until(self._loop.create_task(asyncio.sleep(seconds)), patience_s=seconds + 1)

    def wait_until(self, condition):
        async def poll():
            while not condition():
                await asyncio.sleep(0.01)

        if not condition():
            self.run(poll)

    def settle(self):
        """Until the pool has been refilled, and slots have been cleared. It does not wait for retries."""
        self.wait_until(lambda: not self.agent.node.pool.is_busy)

    def _run_until(self, *futures, patience_s=PATIENCE_S):
        waiting = asyncio.wait([*futures, self._died], timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)
        done, _ = self._loop.run_until_complete(waiting)
        assert not self.host.misuses, "the agent has misused a provider"
        assert not self._bugs, "\n".join(self._bugs)
        assert done, f"still waiting after {patience_s} s of virtual time"
        if self.calls.agent_is_dead:
            raise CrashedError

    def note_bug(self, text):
        if not self.calls.agent_is_dead:
            self._bugs.append(text)

    # Looking, without letting the agent run.

    def records(self):
        """As they are stored."""
        rows = self.database.execute("SELECT id, record FROM sandboxes ORDER BY rowid").fetchall()
        return {sandbox_id: Record.model_validate_json(text) for sandbox_id, text in rows}

    def states(self):
        return {summary.sandbox_id: summary.state for summary in self.agent.node.registry.summaries()}

    def slots(self):
        """From each one's number to its VM's id."""
        return dict(self.database.execute("SELECT number, sandbox_id FROM slots").fetchall())

    def captures(self):
        """How many shared guests and how many templates' own captures are in the cache."""
        kinds = [key.split()[0] for (key,) in self.database.execute("SELECT key FROM cached_snapshots")]
        return kinds.count("guest"), kinds.count("memory")

    def vmm_of(self, vm_id):
        process = self.host.units.get(unit_of(vm_id))
        return process if process and not process.has_ended else None

    def transitions(self):
        """All that any agent has published."""
        if not self.calls.agent_is_dead:
            self._collect_transitions()
        return self._transitions

    def _collect_transitions(self):
        if self.agent:
            self._transitions += self.agent.events.recent
            self.agent.events.recent.clear()
