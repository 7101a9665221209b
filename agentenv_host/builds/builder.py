"""Runs recipes. A step's result is cached under its command and the disk that it started from."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from agentenv_host.builds import plan
from agentenv_host.builds.plan import Action
from agentenv_host.builds.recipe import Copy, Recipe
from agentenv_host.builds.uploads import Uploads
from agentenv_host.config import Config
from agentenv_host.plugin.errors import CapacityError, GuestError, InvalidError
from agentenv_host.plugin.images import Credentials
from agentenv_host.plugin.vmm import MAX_DRIVES
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.snapshots.manifest import Defaults, Drive, Size, Startup
from agentenv_host.templates.conversion import Converter
from agentenv_host.templates.jobs import Job
from agentenv_host.templates.library import Library
from agentenv_host.templates.warm import WarmSnapshots
from agentenv_host.templates.workshop import Workshop


@dataclass(frozen=True)
class Order:
    recipe: Recipe
    size: Size
    free_disk_mib: int
    credentials: Credentials | None = None
    """For the image that the first stage starts from."""
    from_template: bool = False
    """That one must be a template, and is never pulled."""

    def key(self) -> str:
        return _key("build", self.recipe.model_dump(), self.size.model_dump(), self.free_disk_mib, self.from_template)


@dataclass(frozen=True)
class Tools:
    config: Config
    library: Library
    converter: Converter
    workshop: Workshop
    warm: WarmSnapshots
    uploads: Uploads


@dataclass(frozen=True)
class _Built:
    disk: Snapshot
    defaults: Defaults


class Build:
    def __init__(self, tools: Tools, order: Order, job: Job, hold: Hold) -> None:
        self._with = tools
        self._order = order
        self._job = job
        self._hold = hold
        self._stages: dict[int, _Built] = {}

    async def run(self) -> Snapshot:
        """A full host makes it wait. It then goes on from its last step, which is in the cache."""
        while True:
            try:
                return await self._build()
            except CapacityError as error:
                self._job.output(f"Waiting, since {error.message}")
                await asyncio.sleep(error.retry_after_s)

    async def _build(self) -> Snapshot:
        order, recipe, hold = self._order, self._order.recipe, self._hold
        built = await self._stage(len(recipe.stages) - 1)
        self._job.report.step = "finalize"
        commands = recipe.start_command, recipe.ready_command
        startup = Startup(start=commands[0], ready=commands[1]) if any(commands) else None
        manifest = built.disk.manifest.changed(size=order.size, defaults=built.defaults, startup=startup, source=None)
        key = _key("template", manifest.model_dump(), order.free_disk_mib)
        if recipe.force or not (image := await hold.cached(key)):
            manifest = await self._with.library.with_free_disk(manifest, order.free_disk_mib, hold)
            await hold.cache(key, image := await hold.add(lambda _: manifest))
        self._job.say("Starting the template, to capture its memory")
        await self._with.warm.of(image, order.size, hold, self._job.output)
        return image

    async def _stage(self, number: int) -> _Built:
        if number not in self._stages:
            recipe, stage = self._order.recipe, self._order.recipe.stages[number]
            self._job.report.step = "base"
            base = await self._start_of(stage.base, number)
            copied_from = (step.origin for step in stage.steps if isinstance(step, Copy) and step.origin is not None)
            origins = {origin: (await self._start_of(origin, number)).disk.id for origin in copied_from}
            add_account = recipe.dialect == "e2b" and not self._order.from_template
            actions, defaults = plan.plan(recipe, stage, base.defaults, origins, add_account=add_account)
            self._stages[number] = _Built(await self._perform(actions, base.disk), defaults)
        return self._stages[number]

    async def _start_of(self, origin: int | str | None, stage: int) -> _Built:
        order, library, hold = self._order, self._with.library, self._hold
        if isinstance(origin, int):
            if not 0 <= origin < stage:
                raise InvalidError(f"stage {stage} refers to stage {origin}, which does not come before it")
            return await self._stage(origin)
        self._job.say(f"FROM {origin or 'scratch'}")
        if origin is None:
            image = await library.scratch(hold)
        elif order.from_template:
            image = await library.disk_of_template(origin, hold)
        elif order.credentials or order.recipe.force:
            image = await library.fresh(
                origin, order.credentials if origin == order.recipe.stages[0].base else None, hold
            )
        else:
            image = await library.disk_of(origin, hold)
        return _Built(image, image.manifest.defaults)

    async def _perform(self, actions: Sequence[Action], disk: Snapshot) -> Snapshot:
        for done, action in enumerate(actions):
            if action.force or not (cached := await self._hold.cached(_step_key(disk, action))):
                return await self._run(actions[done:], disk)
            self._job.say(f"CACHED {action.label}")
            disk = cached
        return disk

    async def _run(self, actions: Sequence[Action], disk: Snapshot) -> Snapshot:
        job, hold, config = self._job, self._hold, self._with.config
        timeout_s = config.templates.step_timeout_s * config.agent.timeout_scale
        start = await self._with_sources(disk, actions)
        async with self._with.workshop.vm(start, self._order.size, hold, online=True) as vm:
            for action in actions:
                job.report.step = action.step
                job.say(action.label)
                try:
                    async with asyncio.timeout(timeout_s):
                        name = action.label.removeprefix("RUN ")
                        await vm.run(action.command, job.output, name=name)
                        if action.runs_programs:
                            await vm.run(plan.END_STEP, job.output, name=name)
                except TimeoutError:
                    message = f"{action.label[:200]!r} took more than {timeout_s:g} s"
                    raise GuestError(message, hint="see templates.step_timeout_s") from None
                key, disk = _step_key(disk, action), await vm.capture_disk()
                await hold.cache(key, disk)
        return disk

    async def _with_sources(self, disk: Snapshot, actions: Sequence[Action]) -> Snapshot:
        """What the VM starts from: the disk, with a read-only drive for each thing that the actions copy from."""
        hold, uploads = self._hold, self._with.uploads
        origin_ids = {action.origin_id for action in actions if action.origin_id}
        sources = {origin_id: (await hold.get(origin_id)).manifest.disk for origin_id in origin_ids}
        if tars := {action.upload: uploads.chunks(action.upload) for action in actions if action.upload}:
            sources[plan.UPLOADS] = await self._with.converter.folders_from(tars, hold)
        if len(sources) > MAX_DRIVES:
            raise InvalidError(f"a stage may copy from at most {MAX_DRIVES - 1} stages and images")
        if (
            not sources
            and not disk.manifest.startup
            and (warm := await self._with.warm.find(disk, self._order.size, hold))
        ):
            return warm
        drives = [Drive(mount_path=f"{plan.SOURCES}/{name}", read_only=True, image=sources[name]) for name in sources]
        # Each command brings its own user, folder and variables, and must get no others.
        return await hold.add(lambda _: disk.manifest.changed(drives=tuple(drives), defaults=Defaults(user="root")))


def _step_key(disk: Snapshot, action: Action) -> str:
    return _key("step", disk.id, dataclasses.asdict(action.command))


def _key(kind: str, *parts: object) -> str:
    return f"{kind} {hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()}"
