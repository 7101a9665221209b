"""Runs recipes. A step's result is cached under its command and the disk that it started from."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.errors import CapacityError, GuestError, InvalidError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.images import Credentials
from agentenv_host.plugin.manifest import Defaults, Drive, Size, Startup
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.templates import TemplateSettings
from agentenv_host.plugin.vmm import MAX_DRIVES
from agentenv_plugins.builder import plan
from agentenv_plugins.builder.conversion import Converter
from agentenv_plugins.builder.guest_commands import run
from agentenv_plugins.builder.jobs import Job
from agentenv_plugins.builder.plan import Action
from agentenv_plugins.builder.recipe import Copy, Recipe
from agentenv_plugins.builder.transfers import Transfers
from agentenv_plugins.builder.uploads import Uploads


@dataclass(frozen=True)
class BuildRequest:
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
class BuildServices:
    host: Host
    core: BuilderServices
    transfers: Transfers
    converter: Converter
    uploads: Uploads


@dataclass(frozen=True)
class _Built:
    disk: Snapshot
    defaults: Defaults


class Build:
    def __init__(self, services: BuildServices, request: BuildRequest, job: Job, lease: Lease) -> None:
        self._services = services
        self._request = request
        self._job = job
        self._lease = lease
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
        request, recipe, lease = self._request, self._request.recipe, self._lease
        built = await self._stage(len(recipe.stages) - 1)
        self._job.report.step = "finalize"
        commands = recipe.start_command, recipe.ready_command
        startup = Startup(start=commands[0], ready=commands[1]) if any(commands) else None
        manifest = built.disk.manifest.changed(size=request.size, defaults=built.defaults, startup=startup, source=None)
        key = _key("template", manifest.model_dump(), request.free_disk_mib)
        if recipe.force or not (image := await lease.cached(key)):
            manifest = await self._services.transfers.with_free_disk(manifest, request.free_disk_mib, lease)
            await lease.cache(key, image := await lease.add(lambda _: manifest))
        self._job.say("Starting the template, to capture its memory" if startup else "Preparing a guest of its size")
        await self._services.core.warm.prepare(image, request.size, lease, self._job.output)
        return image

    async def _stage(self, number: int) -> _Built:
        if number not in self._stages:
            recipe, stage = self._request.recipe, self._request.recipe.stages[number]
            self._job.report.step = "base"
            base = await self._start_of(stage.base, number)
            copied_from = (step.origin for step in stage.steps if isinstance(step, Copy) and step.origin is not None)
            origins = {origin: (await self._start_of(origin, number)).disk.id for origin in copied_from}
            add_account = recipe.dialect == "e2b" and not self._request.from_template
            actions, defaults = plan.plan(recipe, stage, base.defaults, origins, add_account=add_account)
            self._stages[number] = _Built(await self._perform(actions, base.disk), defaults)
        return self._stages[number]

    async def _start_of(self, origin: int | str | None, stage: int) -> _Built:
        request, transfers, lease = self._request, self._services.transfers, self._lease
        if isinstance(origin, int):
            if not 0 <= origin < stage:
                raise InvalidError(f"stage {stage} refers to stage {origin}, which does not come before it")
            return await self._stage(origin)
        self._job.say(f"FROM {origin or 'scratch'}")
        if origin is None:
            image = await transfers.empty_disk(lease)
        elif request.from_template:
            image = await transfers.disk_of_template(origin, lease)
        elif request.credentials or request.recipe.force:
            image = await transfers.fresh(
                origin, request.credentials if origin == request.recipe.stages[0].base else None, lease
            )
        else:
            image = await self._services.core.resolver.disk_of(origin, lease)
        return _Built(image, image.manifest.defaults)

    async def _perform(self, actions: Sequence[Action], disk: Snapshot) -> Snapshot:
        for done, action in enumerate(actions):
            if action.force or not (cached := await self._lease.cached(_step_key(disk, action))):
                return await self._run(actions[done:], disk)
            self._job.say(f"CACHED {action.label}")
            disk = cached
        return disk

    async def _run(self, actions: Sequence[Action], disk: Snapshot) -> Snapshot:
        job, lease, host = self._job, self._lease, self._services.host
        timeout_s = host.settings(TemplateSettings).step_timeout_s * host.timeout_scale
        start = await self._with_sources(disk, actions)
        async with self._services.core.vms.vm(start, self._request.size, lease, online=True) as vm:
            for action in actions:
                job.report.step = action.step
                job.say(action.label)
                try:
                    async with asyncio.timeout(timeout_s):
                        name = action.label.removeprefix("RUN ")
                        await run(vm, action.command, job.output, name=name)
                        if action.runs_programs:
                            await run(vm, plan.END_STEP, job.output, name=name)
                except TimeoutError:
                    message = f"{action.label[:200]!r} took more than {timeout_s:g} s"
                    raise GuestError(message, hint="see templates.step_timeout_s") from None
                key, disk = _step_key(disk, action), await vm.capture_disk()
                await lease.cache(key, disk)
        return disk

    async def _with_sources(self, disk: Snapshot, actions: Sequence[Action]) -> Snapshot:
        """What the VM starts from: the disk, with a read-only drive for each thing that the actions copy from."""
        lease, uploads = self._lease, self._services.uploads
        origin_ids = {action.origin_id for action in actions if action.origin_id}
        sources = {origin_id: (await lease.get(origin_id)).manifest.disk for origin_id in origin_ids}
        if tars := {action.upload: uploads.chunks(action.upload) for action in actions if action.upload}:
            sources[plan.UPLOADS] = await self._services.converter.folders_from(tars, lease)
        if len(sources) > MAX_DRIVES:
            raise InvalidError(f"a stage may copy from at most {MAX_DRIVES - 1} stages and images")
        if (
            not sources
            and not disk.manifest.startup
            and (warm := await self._services.core.warm.find(disk, self._request.size, lease))
        ):
            return warm
        drives = [Drive(mount_path=f"{plan.SOURCES}/{name}", read_only=True, image=sources[name]) for name in sources]
        # Each command brings its own user, folder and variables, and must get no others.
        return await lease.add(lambda _: disk.manifest.changed(drives=tuple(drives), defaults=Defaults(user="root")))


def _step_key(disk: Snapshot, action: Action) -> str:
    return _key("step", disk.id, dataclasses.asdict(action.command))


def _key(kind: str, *parts: object) -> str:
    return f"{kind} {hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()}"
