"""Runs the proxy's workers as tasks of the test's event loop, which is much quicker than starting processes."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from agentenv_plugins.proxy import worker


class InLoopSupervisor:
    def __init__(self):
        self.tasks = {}

    async def run(self, program):
        assert program.name not in self.tasks
        self.tasks[program.name] = asyncio.create_task(worker.run(Path(program.argv[-1])))
        return SimpleNamespace(has_ended=False)

    async def is_wanted(self, name):
        return name in self.tasks and not self.tasks[name].done()

    async def end(self, name):
        if task := self.tasks.pop(name, None):
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or not task.exception()

    async def end_all(self):
        for name in list(self.tasks):
            await self.end(name)
