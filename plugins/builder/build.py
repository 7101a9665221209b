"""Runs recipes. A step's result is cached under its command and the disk that it started from."""

import asyncio
import dataclasses
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from agentenv_host.plugin.builder import BuilderServices, BuildVm
from agentenv_host.plugin.callers import scoped
from agentenv_host.plugin.errors import CapacityError, ConflictError, GuestError, InvalidError, WorkloadError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.images import Credentials
from agentenv_host.plugin.manifest import Defaults, Drive, Manifest, Size, Startup
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.templates import TemplateSettings
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.plugin.vmm import MAX_DRIVES
from agentenv_plugins.builder import plan
from agentenv_plugins.builder.conversion import Converter
from agentenv_plugins.builder.guest_commands import run
from agentenv_plugins.builder.jobs import Job
from agentenv_plugins.builder.masking import Mask
from agentenv_plugins.builder.plan import Action
from agentenv_plugins.builder.recipe import Recipe, Stage, digest_of
from agentenv_plugins.builder.settings_limits import within_limits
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
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def key(self) -> str:
        return cache_key(
            "build", self.recipe.model_dump(), self.size.model_dump(), self.free_disk_mib, self.from_template
        )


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


@dataclass(frozen=True)
class _Planned:
    start: Snapshot
    actions: list[Action]
    defaults: Defaults
    """That it ends with."""


class Build:
    def __init__(self, services: BuildServices, request: BuildRequest, job: Job, lease: Lease) -> None:
        self._services = services
        self._request = request
        self._job = job
        self._lease = lease
        self._mask = Mask(request.secrets.values())
        self._stages: dict[int, _Built] = {}
        self._plans: dict[int, _Planned] = {}

    async def run(self) -> Snapshot:
        return await waiting_for_room(self._build, self._job)

    async def _build(self) -> Snapshot:
        request, recipe, job = self._request, self._request.recipe, self._job
        built = await self._stage(len(recipe.stages) - 1)
        commands = recipe.start_command, recipe.ready_command
        inherited = self._plans[0].start.manifest.startup if request.from_template else None  # as in E2B
        startup = Startup(start=commands[0], ready=commands[1]) if any(commands) else inherited
        settings = within_limits(built.defaults.image, lambda text: job.say(text, "warn"))
        defaults = built.defaults.model_copy(update={"image": settings})
        manifest = built.disk.manifest.changed(size=request.size, defaults=defaults, startup=startup)
        return await finished(self._services, manifest, request.free_disk_mib, job, self._lease, force=recipe.force)

    async def _stage(self, number: int) -> _Built:
        if number not in self._stages:
            planned = await self._plan(number)
            self._stages[number] = _Built(await self._perform(planned.actions, planned.start), planned.defaults)
        return self._stages[number]

    async def _plan(self, number: int) -> _Planned:
        if number not in self._plans:
            request, stage = self._request, self._request.recipe.stages[number]
            self._job.report.step = "base"
            base = await self._base_of(stage, number)
            named = dict.fromkeys(source.origin for source in stage.sources())
            origins = {name: (await self._start_of(name, number)).disk.id for name in named if name is not None}
            add_account = request.recipe.dialect == "e2b" and not request.from_template
            actions, defaults = await in_own_thread(
                lambda: plan.plan(
                    request.recipe, stage, base.defaults, origins, add_account=add_account, secrets=request.secrets
                )
            )
            self._plans[number] = _Planned(base.start, base.actions + actions, defaults)
        return self._plans[number]

    async def _base_of(self, stage: Stage, number: int) -> _Planned:
        """A cache mount lasts as long as its VM, so a stage that has one is continued in the same VM."""
        if isinstance(stage.base, int) and 0 <= stage.base < number:
            parent = await self._plan(stage.base)
            if any(action.caches for action in parent.actions):
                return parent
        base = await self._start_of(stage.base, number)
        if stage.base_digest and stage.base_digest != digest_of(base.defaults):
            raise ConflictError(f"{stage.base} has changed since the Dockerfile was read", hint="build again")
        if base.defaults.image.on_build and not stage.settings:
            self._job.say("The base's ONBUILD steps are not run; agentenv template build runs them", "warn")
        return _Planned(base.disk, [], base.defaults)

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
        disks = [disk]
        for action in actions:
            if action.force or not (cached := await self._lease.cached(_step_key(disks[-1], action))):
                break
            disks.append(cached)
        done = plan.first_to_run(actions, len(disks) - 1)
        for action in actions[:done]:
            self._job.say(f"CACHED {action.label}")
        return await self._run(actions[done:], disks[done]) if actions[done:] else disks[done]

    async def _run(self, actions: Sequence[Action], disk: Snapshot) -> Snapshot:
        start = await self._with_sources(disk, actions)
        async with self._services.core.vms.vm(start, self._request.size, self._lease, online=True) as vm:
            if any(action.needs_scratch for action in actions):
                await vm.capture_disk()  # only a VM's first capture seals its drives, so no cache gets into a layer
            for action in actions:
                await self._run_one(vm, action)
                key, disk = _step_key(disk, action), await vm.capture_disk()
                await self._lease.cache(key, disk)
        return disk

    async def _run_one(self, vm: BuildVm, action: Action) -> None:
        job, host, name = self._job, self._services.host, action.label.removeprefix("RUN ")
        job.report.step = action.step
        job.say(action.label)
        try:
            async with step_deadline(host, action.label):
                for command in action.commands:
                    await run(vm, command, job.output, name=name, mask=self._mask)
        except WorkloadError as error:
            hint = "run agentenv setup, since this host's guest is too old" if plan.TOO_OLD in error.message else None
            raise WorkloadError(error.message, hint=hint or action.hint) from error

    async def _with_sources(self, disk: Snapshot, actions: Sequence[Action]) -> Snapshot:
        """What the VM starts from: the disk, with a drive for each thing that the actions copy or mount."""
        lease, uploads, converter = self._lease, self._services.uploads, self._services.converter
        origin_ids = {origin_id for action in actions for origin_id in action.origin_ids}
        sources = {origin_id: (await lease.get(origin_id)).manifest.disk for origin_id in origin_ids}
        if tars := {upload: uploads.chunks(upload) for action in actions for upload in action.uploads}:
            sources[plan.UPLOADS] = await converter.folders_from(tars, lease)
        if any(action.needs_scratch for action in actions):
            sources[plan.SCRATCH] = await converter.empty_disk(lease)
        if len(sources) > MAX_DRIVES:
            most = MAX_DRIVES - len(sources) + len(origin_ids)
            raise InvalidError(f"this stage may copy or mount from at most {most} stages and images")
        if (
            not sources
            and not disk.manifest.startup
            and (warm := await self._services.core.warm.find(disk, self._request.size, lease))
        ):
            return warm
        drives = [
            Drive(mount_path=f"{plan.SOURCES}/{name}", read_only=name != plan.SCRATCH, image=layers)
            for name, layers in sources.items()
        ]
        # Each command brings its own user, folder and variables, and must get no others.
        return await lease.add(lambda _: disk.manifest.changed(drives=tuple(drives), defaults=Defaults(user="root")))


async def waiting_for_room(build: Callable[[], Awaitable[Snapshot]], job: Job) -> Snapshot:
    """A full host makes a build wait. It then goes on from its last step, which is in the cache."""
    while True:
        try:
            return await build()
        except CapacityError as error:
            job.output(f"Waiting, since {error.message}")
            await asyncio.sleep(error.retry_after_s)


@asynccontextmanager
async def step_deadline(host: Host, label: str) -> AsyncIterator[None]:
    timeout_s = host.settings(TemplateSettings).step_timeout_s * host.timeout_scale
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        message = f"{label[:200]!r} took more than {timeout_s:g} s"
        raise GuestError(message, hint="see templates.step_timeout_s") from None


async def finished(
    services: BuildServices, manifest: Manifest, free_disk_mib: int, job: Job, lease: Lease, *, force: bool
) -> Snapshot:
    """A build's result as an image, with the capture that its creates need."""
    job.report.step, manifest = "finalize", manifest.changed(source=None)
    key = cache_key("template", manifest.model_dump(), free_disk_mib)
    if force or not (image := await lease.cached(key)):
        manifest = await services.transfers.with_free_disk(manifest, free_disk_mib, lease)
        await lease.cache(key, image := await lease.add(lambda _: manifest))
    job.say("Starting the template, to capture its memory" if manifest.startup else "Preparing a guest of its size")
    await services.core.warm.prepare(image, manifest.size, lease, job.output)
    return image


def _step_key(disk: Snapshot, action: Action) -> str:
    return cache_key("step", disk.id, dataclasses.asdict(action.cache_key))


def cache_key(kind: str, *parts: object) -> str:
    """Teams share no step, since what one wrote may have come from a secret, an upload or the network."""
    return f"{kind} {scoped(hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest())}"
