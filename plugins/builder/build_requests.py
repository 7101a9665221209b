"""Accepts a build in the SDKs' two requests: first its name and size, then its recipe."""

from collections.abc import Mapping
from dataclasses import dataclass

from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.errors import ConflictError, NotFoundError
from agentenv_host.plugin.images import Credentials
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.templates import DEFAULT_TAG, Template, TemplateSettings, check_name, split_reference
from agentenv_plugins.builder.build import Build, BuildRequest, BuildServices
from agentenv_plugins.builder.fair_queue import FairQueue
from agentenv_plugins.builder.jobs import Job, Jobs, Report
from agentenv_plugins.builder.recipe import Recipe
from agentenv_plugins.builder.tags import tags_of

MAX_RESERVATIONS = 10_000
"""Past it the oldest is forgotten. Only clients that never came back leave any."""


@dataclass(frozen=True)
class Reservation:
    job: Job
    tags: list[str]
    size: Size
    free_disk_mib: int


class BuildRequests:
    def __init__(self, services: BuildServices, jobs: Jobs) -> None:
        self._services = services
        self._names = services.core.names
        self._jobs = jobs
        self._reservations: dict[str, Reservation] = {}
        self.queue = FairQueue(services.host.settings(TemplateSettings).parallel_builds)

    async def reserve(self, reference: str, more_tags: list[str], size: Size, free_disk_mib: int) -> Reservation:
        check_name(reference)
        name, tag = split_reference(reference, default_tag="")
        tags = tags_of(name, [tag, *more_tags] if tag else more_tags) or [DEFAULT_TAG]
        for each in tags:
            await self._names.check_free_for_image(f"{name}:{each}")
        await self._services.core.check_build(size)
        self._jobs.check_room()
        if len(self._reservations) >= MAX_RESERVATIONS:
            del self._reservations[next(iter(self._reservations))]
        reservation = Reservation(self._jobs.new(name), tags, size, free_disk_mib)
        self._reservations[reservation.job.report.id] = reservation
        return reservation

    async def start(
        self,
        job_id: str,
        recipe: Recipe,
        credentials: Credentials | None,
        secrets: Mapping[str, bytes],
        *,
        from_template: bool,
    ) -> None:
        # The same recipe is another build once a template that it starts from has changed.
        aliases = self._services.host.settings(TemplateSettings).aliases
        bases = [await self._names.find(aliases.get(name, name)) for name in sorted(recipe.images())]
        if not (reserved := self._reserved(job_id)):
            await self._jobs.report(job_id)
            raise ConflictError(f"build {job_id} has been started already")
        job, uploads = reserved.job, self._services.uploads
        request = BuildRequest(recipe, reserved.size, reserved.free_disk_mib, credentials, from_template, secrets)

        async def build(lease: Lease) -> Snapshot:
            await self._services.core.check_build(request.size)  # again, since those before it may have used the quota
            return await Build(self._services, request, job, lease).run()

        async def publish(image: Snapshot) -> None:
            first, *rest = reserved.tags
            await self._names.assign(Template(job.report.template, first, image.id, build_id=job_id), rest)

        key = (
            None
            if credentials or secrets or recipe.force
            else f"{request.key()} {[base.build_id for base in bases if base and not base.image]}"
        )
        self._jobs.start(job, self.queue, build, key=key, publish=publish)
        del self._reservations[job_id]
        uploads.keep(recipe.uploads())
        job.outcome.add_done_callback(lambda _: uploads.release(recipe.uploads()))

    async def report(self, name: str, job_id: str) -> Report:
        reserved = self._reserved(job_id)
        report = reserved.job.report if reserved else await self._jobs.report(job_id)
        if report.template != name:
            raise NotFoundError(f"build {job_id} is not one of the template {name[:256]!r}")
        return report

    def _reserved(self, job_id: str) -> Reservation | None:
        found = self._reservations.get(job_id)
        return found if found and found.job.team == current_caller().team else None
